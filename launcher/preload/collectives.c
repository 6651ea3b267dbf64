// Collectives, the making and freeing of communicators, one-sided calls and I/O.

static HOT void count_bytes(struct call *call, int64_t bytes) {
    call->record->bytes = bytes;
    call->thread->shared->totals[call->record->function].bytes += bytes;
}

static HOT void before_plain(struct call *call) {
    if (HAS(target))
        call->record->peer = world_rank(call->communicator, INT(target)), call->record->role = ROLE_TARGET;
}

static HOT void after_plain(struct call *call) {
    if (HAS(type) && INT(target) >= 0)
        count_bytes(call, bytes_of(HAS(count) ? COUNT(count) : 1, ARG(type)));
}

static HOT void before_collective(struct call *call) {
    struct communicator *c = call->communicator;
    struct record *record = call->record;
    if (!c || call->function->kind == KIND_persistent) return;
    record->role = HAS(request) ? ROLE_COLLECTIVE_STARTED : ROLE_COLLECTIVE;
    record->number = ++c->collectives, record->tag = c->size + (c->is_inter ? c->peers : 0);
    if (HAS(root)) record->peer = INT(root) == abi.root ? segment->rank : world_rank(c, INT(root));
}

// The bytes of the shares from `first` up to `end`. Counts and types may each be one or an array.
static RARE int64_t bytes_of_shares(word count, word counts, word type, word types, int first, int end,
                                    bool is_large) {
    int64_t total = counts ? 0 : count * (end - first), bytes = 0;
    for (int i = first; counts && i < end; i++) {
        int64_t each = is_large ? ((int64_t *)counts)[i] : ((int *)counts)[i];
        if (types)
            bytes += bytes_of(each, handle_at(types, i));
        else
            total += each;
    }
    return bytes + bytes_of(total, type);
}

static HOT int64_t own_share(struct call *call) {
    const struct communicator *c = call->communicator;
    if (INT(root) < 0) return 0; // the root's side of an intercommunicator
    if (call->function->kind == KIND_collective && (!HAS(buffer) || ARG(buffer) != abi.in_place))
        return bytes_of(COUNT(count), ARG(type));
    if (!c) return 0;
    int first = 0, end = call->function->is_among_neighbours ? c->neighbours : c->peers;
    if (call->function->kind == KIND_to_each_member) end = c->size;
    if (call->function->kind == KIND_collective) first = c->rank, end = first + 1;
    if (HAS(buffer) && ARG(buffer) == abi.in_place)
        return bytes_of_shares(COUNT(other_count), ARG(other_counts), ARG(other_type),
                               ARG(other_types), first, end, call->is_large);
    return bytes_of_shares(COUNT(count), ARG(counts), ARG(type), ARG(types), first, end,
                           call->is_large);
}

static RARE void add_new(enum kind kind, word handle, struct communicator *parent, uint32_t number,
                         int tag) {
    if (handle == abi.null_comm) return;
    if (kind == KIND_gather_members) { // only its members call, so the parent's count is no use
        struct communicator c = describe(handle, true);
        struct channel *counter = find_channel(c.id, NOBODY, tag, ROLE_COLLECTIVE);
        if (counter) return add_derived(handle, c, mix(tag, ++counter->count));
        release_members(c.members);
    }
    if (!parent) return forget_handle(handle);
    uint64_t seed = mix(parent->id, number);
    if (kind == KIND_copy) return add_copy(handle, parent, seed); // MPI_Comm_idup's is not ready
    struct communicator c = describe(handle, false);
    int unused;
    if (kind == KIND_derive_cart) mpi.Cartdim_get(handle, &c.neighbours), c.neighbours *= 2;
    if (kind == KIND_derive_graph) mpi.Graph_neighbors_count(handle, c.rank, &c.neighbours);
    if (kind == KIND_derive_dist_graph)
        mpi.Dist_graph_neighbors_count(handle, &unused, &c.neighbours, &unused);
    add_derived(handle, c, seed);
}

static HOT void after_collective(struct call *call) {
    struct record *record = call->record;
    if (HAS(type) || HAS(types)) count_bytes(call, own_share(call));
    if (HAS(new) || HAS(new_file)) {
        word handle = HAS(new) ? handle_at(ARG(new), 0) : *(word *)ARG(new_file);
        add_new(call->function->kind, handle, call->communicator, record->number, INT(tag));
    }
    if (!HAS(request) || !call->communicator) return;
    struct message *m = new_message(call->communicator, record->role, record->peer, record->tag);
    if (!m) return;
    m->number = record->number, m->bytes = record->bytes, m->is_active = true;
    remember(handle_at(ARG(request), 0), m);
}

// Before the call, since another thread may be given the same handle as soon as it is free.
static HOT void before_free(struct call *call) {
    if (!ARG(old) && !ARG(old_file)) return;
    word handle = HAS(old) ? handle_at(ARG(old), 0) : *(word *)ARG(old_file);
    const struct communicator *c = *communicator_link(handle);
    if (c) call->record->comm = c->id;
    if (handle != abi.world && handle != abi.self) forget_handle(handle);
}
