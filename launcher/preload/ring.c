// The clock, each thread's ring, and the rate budget.

#include <time.h>

enum {
    BURST = RING_RECORDS / 2, // calls that may come at once before the budget applies
    LONG = 8,                 // intervals from which a call, or a gap before one, is long
    FOLLOWERS = 16,           // calls that are kept after one of those
    POLL_COST = 10,           // intervals for a poll that found nothing
    FOLD_SPAN = 2000,         // intervals
    PATIENCE = 25000,         // naps without any sign of the sampler
    NAP_NS = 200000,
};

struct local { // the part of a thread's state that the sampler has no use for
    struct thread *shared;
    struct record *ring;
    void *frame; // of the call that it is in
    int64_t head, limit, stalled_at, last_end, due[2], region_due;
    int followers;
    bool is_taken, is_over_budget;
    void *scratch;
    size_t scratch_size;
} __attribute__((aligned(64)));

static struct segment *segment;
static struct local locals[MAX_THREADS];
static __thread struct local *self __attribute__((tls_model("initial-exec")));
static pthread_key_t thread_key;
static bool uses_counter, is_paused;

static int64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void nap(long ns) { // unlike nanosleep, this is no cancellation point and sets no errno
    int saved = errno;
    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &(struct timespec){0, ns}, NULL);
    errno = saved;
}

#if defined(__x86_64__)
#define COUNTER_SOURCE "tsc\n"
static HOT int64_t read_counter(void) { return __builtin_ia32_rdtsc(); }
#elif defined(__aarch64__)
#define COUNTER_SOURCE "arch_sys_counter\n"
static HOT int64_t read_counter(void) {
    int64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}
#endif

static HOT int64_t ticks(void) { return uses_counter ? read_counter() : monotonic_ns(); }

// The counter and CLOCK_MONOTONIC at one moment. The sampler calls this too.
EXPORT void distprof_clock_pair(int64_t pair[2]) {
    for (int64_t tries = 0, best = INT64_MAX; tries < 3; tries++) {
        int64_t before = read_counter(), now = monotonic_ns(), span = read_counter() - before;
        if (span < best) best = span, pair[0] = before + span / 2, pair[1] = now;
    }
}

// The counter is equal on all cores and steady only where the kernel itself relies on it.
static bool kernel_trusts_counter(void) {
    char name[32] = "";
    int file = open("/sys/devices/system/clocksource/clocksource0/current_clocksource", O_RDONLY);
    bool trusts = read(file, name, sizeof name - 1) > 0 && !strcmp(name, COUNTER_SOURCE);
    close(file);
    return trusts;
}

static int64_t number_at(const char *text) { // strtol's symbol depends on glibc's version
    int64_t number = 0;
    while (*text >= '0' && *text <= '9') number = number * 10 + *text++ - '0';
    return number;
}

static void prepare_segment(void *memory) {
    struct segment *new = memory;
    const char *settings = find_wrapper();
    int64_t first[2], later[2];
    distprof_clock_pair(first);
    new->uses_counter = uses_counter = kernel_trusts_counter();
    new->first_tick = first[!uses_counter], new->first_ns = first[1];
    do distprof_clock_pair(later);
    while (later[1] - first[1] < 20000);
    double ticks_per_ns = (double)(later[!uses_counter] - new->first_tick) / (later[1] - first[1]);
    new->interval = number_at(settings) * ticks_per_ns;
    new->is_outside_window = strstr(settings, " 1") != NULL;
}

static void forget_in_child(void) { segment = NULL, self = NULL; }

static void release_thread(void *local) {
    self = NULL;
    __atomic_clear(&((struct local *)local)->is_taken, __ATOMIC_RELEASE);
}

static RARE void attach(void) {
    static bool has_tried; // a fork inherits this, and so stays out
    if (has_tried || __atomic_test_and_set(&has_tried, __ATOMIC_ACQ_REL) || !__register_atfork) return;
    int saved = errno;
    if (find_wrapper() && pthread_key_create && !pthread_key_create(&thread_key, release_thread) &&
        !__register_atfork(NULL, NULL, forget_in_child, NULL))
        __atomic_store_n(&segment, share(sizeof *segment, prepare_segment), __ATOMIC_RELEASE);
    errno = saved;
}

// A thread that has ended passes its place on, so a place holds the totals of all its tenants.
static RARE struct local *adopt_thread(void) {
    for (int64_t index = 0; segment && index < MAX_THREADS; index++) {
        struct local *t = &locals[index];
        if (__atomic_test_and_set(&t->is_taken, __ATOMIC_ACQUIRE)) continue;
        if (!t->shared) __atomic_fetch_add(&segment->threads_used, 1, __ATOMIC_RELEASE);
        t->shared = &segment->threads[index];
        t->ring = index < MAX_RINGS ? segment->rings[index] : NULL;
        t->shared->tid = syscall(SYS_gettid);
        t->frame = NULL, t->stalled_at = -1, t->shared->depth = 0;
        pthread_setspecific(thread_key, t);
        return self = t;
    }
    if (segment) segment->is_crowded = true;
    return NULL;
}

static HOT void publish(struct local *t) {
    __atomic_store_n(&t->shared->head, t->head, __ATOMIC_RELEASE);
}

// Looks at the sampler's progress, which costs a cache miss, only twice for each lap of the ring.
static RARE bool make_room(struct local *t) {
    if (!t->ring) return false;
    for (int naps = 0;; naps++) {
        int64_t tail = __atomic_load_n(&t->shared->tail, __ATOMIC_ACQUIRE), used = t->head - tail;
        if (tail == t->stalled_at) return false;
        publish(t);
        bool is_heard = used < RING_RECORDS / 2 || naps % 16 || ring_bell();
        if (used < RING_RECORDS) {
            t->limit = tail + (used < RING_RECORDS / 2 ? RING_RECORDS / 2 : RING_RECORDS);
            return true;
        }
        if (segment->interval || segment->is_unread || !is_heard || naps == PATIENCE)
            t->stalled_at = tail;
        else
            nap(NAP_NS);
    }
}

static HOT bool write_record(struct local *t, const struct record *record) {
    if (unlikely(t->head >= t->limit) && !make_room(t)) return false;
    __builtin_prefetch(&t->ring[(t->head + 32) % (uint64_t)RING_RECORDS], 1);
    t->ring[t->head++ % (uint64_t)RING_RECORDS] = *record;
    return true;
}

static RARE void close_fold(struct local *t) {
    struct record fold = t->shared->fold;
    t->shared->fold.number = 0;
    if (!write_record(t, &fold)) t->shared->lost += fold.number;
    publish(t);
}

static HOT void add_to_fold(struct local *t, const struct record *call) {
    struct record *fold = &t->shared->fold;
    if (unlikely(!fold->number))
        *fold = (struct record){.start = call->start, .function = call->function, .role = ROLE_FOLD};
    if (fold->function != call->function) fold->function = MIXED;
    fold->end = call->end, fold->bytes += call->end - call->start, fold->number++;
    if (unlikely(fold->end - fold->start > FOLD_SPAN * segment->interval || fold->number >> 30))
        close_fold(t);
}

// A leaky bucket that every call fills, kept or not. Fruitless polls have one of their own, so
// that a polling loop does not use up the budget of the call that ends it.
static HOT bool fits_budget(struct local *t, int64_t start, int64_t end, bool is_fruitless) {
    int64_t interval = segment->interval, gap = start - t->last_end, due = t->due[is_fruitless];
    if (!interval) return true;
    t->last_end = end;
    if (due < end - BURST * interval) due = end - BURST * interval;
    if (due < end + BURST / 64 * interval) due += is_fruitless ? POLL_COST * interval : interval;
    t->due[is_fruitless] = due;
    t->is_over_budget = due > end;
    if (unlikely(end - start > LONG * interval || gap > LONG * interval)) {
        t->followers = FOLLOWERS;
        return true;
    }
    return t->followers ? t->followers-- : !t->is_over_budget;
}

static HOT void *scratch(struct local *t, size_t size) {
    if (unlikely(size > t->scratch_size)) {
        free(t->scratch);
        t->scratch = malloc(2 * size);
        t->scratch_size = t->scratch ? 2 * size : 0;
    }
    return t->scratch;
}
