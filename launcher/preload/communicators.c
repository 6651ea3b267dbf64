// Communicators: an identity that all members arrive at without a message, and world ranks.

struct members { // shared by a communicator and its copies
    int references;
    word group;   // that peers are ranks of
    int world[];  // each peer's world rank + 3, or 0 until it is needed
};

enum { COMMUNICATOR_BUCKETS = 256 };
static struct communicator *by_handle[COMMUNICATOR_BUCKETS], *spare_communicators;
static word world_group;
static bool is_multithreaded, is_locked;

// One lock for all the tables, and only under MPI_THREAD_MULTIPLE. No blocking call holds it.
static HOT void lock(void) {
    if (!is_multithreaded) return;
    for (int spins = 0; __atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE);)
        while (__atomic_load_n(&is_locked, __ATOMIC_RELAXED))
            if (++spins > 1000) sched_yield();
}

static HOT void unlock(void) { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }

static HOT uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ (value + 0x632be59bd9b4e019)) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static HOT struct communicator **communicator_link(word handle) {
    struct communicator **link = &by_handle[mix(0, handle) % COMMUNICATOR_BUCKETS];
    while (*link && (*link)->handle != handle) link = (struct communicator **)&(*link)->next;
    return link;
}

static RARE int translate(word group, int rank) {
    int world = NOBODY;
    mpi.Group_translate_ranks(group, 1, &rank, world_group, &world);
    return world < 0 ? NOBODY : world; // a spawned process has no rank in our world
}

// Translating all members at once would take Open MPI quadratic time.
static HOT int world_rank(const struct communicator *c, int rank) {
    if (!c || rank < 0 || rank >= c->peers) return NOBODY;
    struct members *members = c->members;
    if (!members) return rank;
    if (unlikely(!members->world[rank])) members->world[rank] = translate(members->group, rank) + 3;
    return members->world[rank] - 3;
}

static void release_members(struct members *members) {
    if (members && --members->references == 0) {
        mpi.Group_free((word)&members->group);
        free(members);
    }
}

static HOT void release_communicator(struct communicator *c) {
    if (c && unlikely(--c->references == 0)) {
        release_members(c->members);
        c->next = spare_communicators, spare_communicators = c;
    }
}

// Pending messages keep it alive, but MPI may hand out its handle again at once.
static void forget_handle(word handle) {
    struct communicator **link = communicator_link(handle), *c = *link;
    if (c) *link = c->next, release_communicator(c);
}

static void add_communicator(word handle, struct communicator described) {
    forget_handle(handle);
    struct communicator *c = spare_communicators;
    if (c)
        spare_communicators = c->next;
    else if (segment->communicators_used < MAX_COMMUNICATORS)
        c = &segment->communicators[segment->communicators_used++];
    else
        return release_members(described.members);
    *c = described;
    c->handle = handle, c->references = 1;
    *communicator_link(handle) = c;
}

static void add_copy(word handle, const struct communicator *of, uint64_t seed) {
    struct members *members = of->members;
    if (members) members->references++;
    add_communicator(handle, (struct communicator){.id = mix(seed, 0) >> 1,
                                                   .rank = of->rank,
                                                   .size = of->size,
                                                   .peers = of->peers,
                                                   .is_inter = of->is_inter,
                                                   .neighbours = of->neighbours,
                                                   .members = members});
}

static uint64_t hash_members(word group, int count) {
    uint64_t hash = 0;
    for (int rank = 0; rank < count; rank++) hash = mix(hash, translate(group, rank));
    return hash;
}

// Its id is a hash of its members, equal on both sides of an intercommunicator. Those that one
// call derives from one parent are disjoint, so there the first member tells them apart.
static struct communicator describe(word handle, bool by_all_members) {
    struct communicator c = {0};
    word local = 0, remote = 0;
    mpi.Comm_rank(handle, &c.rank);
    mpi.Comm_size(handle, &c.size);
    mpi.Comm_test_inter(handle, &c.is_inter);
    mpi.Comm_group(handle, &local);
    c.peers = c.size, c.id = hash_members(local, by_all_members ? c.size : 1);
    if (c.is_inter) {
        mpi.Group_free((word)&local);
        mpi.Comm_remote_size(handle, &c.peers);
        mpi.Comm_remote_group(handle, &remote);
        c.id = (uint64_t)c.id + hash_members(remote, by_all_members ? c.peers : 1);
    }
    struct members *members = calloc(1, sizeof *members + c.peers * sizeof(int));
    if (members)
        members->references = 1, members->group = c.is_inter ? remote : local;
    else
        c.peers = 0;
    c.members = members;
    return c;
}

static void add_derived(word handle, struct communicator described, uint64_t seed) {
    described.id = mix(seed, described.id) >> 1;
    add_communicator(handle, described);
}

static void add_predefined(void) {
    struct communicator world = {.id = WORLD};
    int level = 0;
    mpi.Comm_rank(abi.world, &world.rank);
    mpi.Comm_size(abi.world, &world.size);
    mpi.Comm_group(abi.world, &world_group);
    mpi.Query_thread((word)&level);
    is_multithreaded = level >= abi.thread_multiple;
    segment->rank = world.rank, segment->size = world.peers = world.size;
    add_communicator(abi.world, world);
    add_derived(abi.self, describe(abi.self, false), 0);
}
