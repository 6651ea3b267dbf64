// Named regions: from Python's distprof.region, ROCTx and NVTX. They need no MPI.

enum { NAME_SLOTS = 2 * MAX_REGION_NAMES, OPEN_RANGES = 1 << 10 };

static uint16_t name_slots[NAME_SLOTS]; // a name's number + 1
static bool is_naming;

// By content, since programs build names in buffers. The last number stands for all further ones.
static int number_of_name(const char *name) {
    uint64_t hash = 0;
    size_t length = strnlen(name, sizeof segment->regions[0].name - 1);
    for (size_t i = 0; i < length; i++) hash = (hash ^ name[i]) * 0x100000001b3;
    for (uint64_t slot = mix(0, hash) % NAME_SLOTS;;) {
        int found = __atomic_load_n(&name_slots[slot], __ATOMIC_ACQUIRE);
        if (found) {
            const char *known = segment->regions[found - 1].name;
            if (!strncmp(known, name, length) && !known[length]) return found - 1;
            slot = (slot + 1) % NAME_SLOTS;
        } else if (segment->regions_used == MAX_REGION_NAMES) {
            return MAX_REGION_NAMES - 1;
        } else if (__atomic_test_and_set(&is_naming, __ATOMIC_ACQUIRE)) {
            sched_yield();
        } else {
            int number = segment->regions_used;
            if (!name_slots[slot] && number < MAX_REGION_NAMES) {
                if (number < MAX_REGION_NAMES - 1)
                    memcpy(segment->regions[number].name, name, length);
                else
                    memcpy(segment->regions[number].name, "[other regions]", 16);
                __atomic_store_n(&segment->regions_used, number + 1, __ATOMIC_RELEASE);
                __atomic_store_n(&name_slots[slot], number + 1, __ATOMIC_RELEASE);
            }
            __atomic_clear(&is_naming, __ATOMIC_RELEASE);
        }
    }
}

static struct local *region_thread(void) {
    if (!segment) attach();
    struct local *t = self ? self : adopt_thread();
    return t && !t->frame ? t : NULL; // MPI's own ranges would come between a call's records
}

static struct visit begin_visit(struct local *t, const char *name) {
    return (struct visit){.name = number_of_name(name ? name : ""), .busy = t->shared->busy, .start = ticks()};
}

// Totals are exact. Short visits above the rate budget get no record.
static void end_visit(struct local *t, const struct visit *visit, int depth, bool is_outermost) {
    int64_t end = ticks(), interval = segment->interval, duration = end - visit->start;
    struct region *total = &segment->regions[visit->name];
    __atomic_fetch_add(&total->count, 1, __ATOMIC_RELAXED);
    if (is_outermost) __atomic_fetch_add(&total->ticks, duration, __ATOMIC_RELAXED);
    if (is_outermost && depth >= 0)
        __atomic_fetch_add(&total->mpi_ticks, t->shared->busy - visit->busy, __ATOMIC_RELAXED);
    if (t->region_due < end - BURST / 2 * interval) t->region_due = end - BURST / 2 * interval;
    if (segment->is_outside_window || (t->region_due > end && duration < LONG * interval)) return;
    t->region_due += interval;
    struct record record = {.start = visit->start, .end = end, .number = visit->name, .tag = depth, .role = ROLE_REGION};
    t->shared->lost += !write_record(t, &record);
    publish(t);
}

EXPORT int distprof_push(const char *name) {
    struct local *t = region_thread();
    if (!t) return -1;
    if (t->shared->depth < MAX_DEPTH) t->shared->visits[t->shared->depth] = begin_visit(t, name);
    return t->shared->depth++;
}

EXPORT int distprof_pop(void) {
    struct local *t = region_thread();
    if (!t || !t->shared->depth) return -1;
    int depth = --t->shared->depth;
    if (depth >= MAX_DEPTH) return depth;
    const struct visit *visits = t->shared->visits;
    bool is_outermost = true; // of a recursion, whose time must count once
    for (int above = 0; above < depth; above++) is_outermost &= visits[above].name != visits[depth].name;
    end_visit(t, &visits[depth], depth, is_outermost);
    return depth;
}

// Ranges may overlap, and end on another thread. One that too many later ones outlive is dropped.
static struct {
    uint64_t id;
    struct visit visit;
} ranges[OPEN_RANGES];

static uint64_t start_range(const char *name, uint64_t id) {
    static uint64_t started;
    struct local *t = region_thread();
    if (!id) id = __atomic_add_fetch(&started, 1, __ATOMIC_RELAXED);
    if (t) ranges[id % OPEN_RANGES].visit = begin_visit(t, name), ranges[id % OPEN_RANGES].id = id;
    return id;
}

static void end_range(uint64_t id) {
    struct local *t = region_thread();
    if (!t || !id || ranges[id % OPEN_RANGES].id != id) return;
    ranges[id % OPEN_RANGES].id = 0;
    end_visit(t, &ranges[id % OPEN_RANGES].visit, -1, true);
}

// ROCTx: recorded, and passed on to its library for other tools.
#define ROCTX(name)                                                                            \
    __asm__(".symver wrapped_" #name ", " #name "@DISTPROF");                                  \
    static mpi_function real_##name;                                                           \
    EXPORT uint64_t wrapped_##name(word argument)
#define PASS_ON(name)                                                                          \
    ((uint64_t(*)(word))(void *)(real_##name ? real_##name : resolve(&real_##name, #name)))(argument)

ROCTX(roctxRangePushA) { return distprof_push((char *)argument), PASS_ON(roctxRangePushA); }
ROCTX(roctxRangePop) { return distprof_pop(), PASS_ON(roctxRangePop); }
ROCTX(roctxRangeStartA) { return start_range((char *)argument, PASS_ON(roctxRangeStartA)); }
ROCTX(roctxRangeStop) { return end_range(argument), PASS_ON(roctxRangeStop); }

// NVTX is only headers. It loads the library in NVTX_INJECTION64_PATH, which fills in its tables.
struct nvtx_event {
    char unused[32];
    int32_t kind; // 1 for text, and 3 for text that was registered
    const char *text;
};

static const char *text_of(const struct nvtx_event *event) {
    return event && (event->kind == 1 || event->kind == 3) ? event->text : "[unnamed]";
}

static uint64_t start_text(const char *name) { return start_range(name, 0); }
static uint64_t start_event(const struct nvtx_event *event) { return start_range(text_of(event), 0); }
static int push_event(const struct nvtx_event *event) { return distprof_push(text_of(event)); }
static int push_wide(void) { return distprof_push(text_of(NULL)); }

// All domains share one stack.
#define IN_DOMAIN __attribute__((unused)) void *domain
static uint64_t start_in(IN_DOMAIN, const struct nvtx_event *event) { return start_event(event); }
static void end_in(IN_DOMAIN, uint64_t id) { end_range(id); }
static int push_in(IN_DOMAIN, const struct nvtx_event *event) { return push_event(event); }
static const char *register_in(IN_DOMAIN, const char *text) { return strdup(text); }
static const char *create_domain(void) { return "domain"; }

EXPORT int InitializeInjectionNvtx2(const void *(*get_export_table)(uint32_t)) {
    enum { CALLBACKS = 1, CORE = 1, DOMAINS = 5 };
    static void *const core[] = {[4] = start_event, [5] = start_text,    [7] = end_range, [8] = push_event,
                                 [9] = distprof_push, [10] = push_wide, [11] = distprof_pop, [12] = NULL};
    static void *const domains[] = {[2] = start_in,      [3] = end_in,       [4] = push_in,
                                    [5] = distprof_pop, [10] = register_in, [12] = create_domain};
    const struct {
        size_t size;
        int (*get_functions)(int module, void ****table, unsigned *count);
    } *callbacks = get_export_table(CALLBACKS);
    for (int module = CORE; callbacks && module <= DOMAINS; module += DOMAINS - CORE) {
        void ***table, *const *ours = module == CORE ? core : domains;
        unsigned count;
        if (!callbacks->get_functions(module, &table, &count)) continue;
        for (unsigned id = 0; id < count && id < sizeof core / sizeof *core; id++)
            if (ours[id] && table[id]) *table[id] = ours[id];
    }
    return callbacks != NULL;
}
