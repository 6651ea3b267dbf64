// Sends, receives, probes, and the calls that complete requests.

static HOT void before_message(struct call *call) {
    if ((call->send = describe_send(call))) post(call->send), show(call->record, call->send, ROLE_SEND);
    if ((call->receive = describe_receive(call)))
        post(call->receive), show(call->record, call->receive, ROLE_POSTED);
}

// The status of MPI_Isendrecv says nothing reliable, so its receive counts as it was posted.
static HOT void resolve_as_posted(struct call *call, struct message *m) {
    if (m->is_deferred) abandon(m);
    m->bytes = HAS(other_count) ? bytes_of(COUNT(other_count), ARG(other_type))
                                : bytes_of(COUNT(count), ARG(type));
    m->is_active = m->is_resolved = true;
}

static HOT void after_message(struct call *call, bool succeeded) {
    struct message *send = call->send, *receive = call->receive;
    if (HAS(dest) && send) {
        confirm(send);
        if (succeeded)
            send->bytes = bytes_of(COUNT(count), ARG(type)), count_sent(call, send);
        else
            abandon(send), call->record->number = 0;
        if (succeeded && HAS(request) && !receive)
            remember(handle_at(ARG(request), 0), send);
        else
            free_message(send);
    }
    if (HAS(source) && receive) {
        confirm(receive);
        if (!call->parts) call->record->number = receive->number;
        if (succeeded && HAS(request)) {
            if (HAS(dest)) resolve_as_posted(call, receive);
            return remember(handle_at(ARG(request), 0), receive);
        }
        if (succeeded)
            count_received(call, receive, ARG(status));
        else
            abandon(receive);
        free_message(receive);
    }
}

static HOT void after_persistent(struct call *call) {
    struct message *m = HAS(dest) ? describe_send(call) : describe_receive(call);
    if (!m) return;
    if (HAS(dest)) m->bytes = bytes_of(COUNT(count), ARG(type));
    m->is_persistent = true;
    remember(handle_at(ARG(request), 0), m);
}

// A matched probe takes its message out of the queue, and so is numbered like a receive.
static HOT void before_probe(struct call *call) {
    if (!(call->receive = describe_receive(call))) return;
    if (HAS(matched)) post(call->receive);
    show(call->record, call->receive, ROLE_POSTED);
}

static HOT void after_probe(struct call *call, bool has_found) {
    struct message *m = call->receive;
    if (!m) return;
    if (HAS(matched)) confirm(m);
    if (!has_found) {
        if (HAS(matched)) withdraw(m), call->record->number = 0;
        return free_message(m);
    }
    struct arrival arrival = read_status(ARG(status));
    if (HAS(matched)) {
        resolve_receive(m, &arrival);
        m->is_resolved = true;
        report(call, m, ROLE_PROBE);
        return remember(handle_at(ARG(matched), 0), m);
    }
    struct communicator *c = m->communicator;
    m->peer = world_rank(c, arrival.source), m->tag = arrival.tag, m->bytes = arrival.bytes;
    if (m->peer != NOBODY && !c->oldest_deferred && !c->is_spoilt) {
        struct channel *channel = find_channel(m->comm, m->peer, m->tag, m->role);
        if (channel && !channel->is_spoilt) m->number = channel->count + 1;
    }
    report(call, m, ROLE_PROBE);
    free_message(m);
}

static HOT int64_t number_of_requests(const struct call *call) {
    return !ARG(requests) ? 0 : !HAS(length) ? 1 : INT(length) > 0 ? INT(length) : 0;
}

static HOT void before_start(struct call *call) {
    for (int64_t i = 0; i < number_of_requests(call); i++) {
        struct message *m = *request_link(handle_at(ARG(requests), i), INT64_MAX);
        if (m && m->is_persistent) m->function = call->record->function, post(m);
    }
}

static HOT void after_start(struct call *call, bool succeeded) {
    for (int64_t i = 0; i < number_of_requests(call); i++) {
        struct message *m = *request_link(handle_at(ARG(requests), i), INT64_MAX);
        if (!m || !m->is_persistent) continue;
        confirm(m);
        if (!succeeded)
            abandon(m);
        else if (m->role == ROLE_SEND)
            count_sent(call, m);
    }
}

static HOT void before_requests(struct call *call) {
    int64_t length = call->length = number_of_requests(call);
    bool lacks_statuses = HAS(statuses) && ARG(statuses) == abi.ignored_status;
    size_t room = lacks_statuses ? length * sizeof(any_status) : 0;
    char *memory = scratch(call->thread, room + length * sizeof(word));
    if (unlikely(!memory || !length)) {
        segment->is_crowded |= length > 0, call->length = 0;
        return;
    }
    if (lacks_statuses) ARG(statuses) = (word)memory;
    call->handles = (word)(memory + room), call->as_of = remembered;
    memcpy(memory + room, (void *)ARG(requests), length * abi.handle_size);
    if (HAS(flag) || call->function->kind != KIND_completion) return; // it will not block
    const struct message *first = *request_link(handle_at(call->handles, 0), call->as_of);
    if (first && first->is_active) {
        int role = first->role == ROLE_SEND ? ROLE_SEND_DONE : first->role;
        show(call->record, first, role == ROLE_COLLECTIVE_STARTED ? ROLE_COLLECTIVE_DONE : role);
    }
}

static HOT struct message *take_request(struct call *call, int64_t index, bool even_if_persistent) {
    struct message **link = request_link(handle_at(call->handles, index), call->as_of), *m = *link;
    if (m && (even_if_persistent || !m->is_persistent)) *link = m->next;
    return m;
}

static HOT void complete(struct call *call, int64_t index, word status) {
    struct message *m = take_request(call, index, false);
    if (!m) return;
    if (call->function->kind == KIND_matched) {
        m->function = call->record->function;
        if (HAS(request)) return remember(handle_at(ARG(request), 0), m);
    }
    if (m->is_active && m->role == ROLE_POSTED)
        count_received(call, m, status);
    else if (m->is_active && m->role != ROLE_SEND)
        report(call, m, ROLE_COLLECTIVE_DONE);
    // A send's completion matters only if somebody had to wait for it.
    else if (m->is_active && call->record->end - call->record->start > NOTICEABLE_TICKS)
        report(call, m, ROLE_SEND_DONE);
    m->is_active = false;
    if (!m->is_persistent) free_message(m);
}

static RARE void abandon_request(word handle, int64_t as_of) {
    struct message **link = request_link(handle, as_of), *m = *link;
    if (!m) return;
    *link = m->next;
    if (m->is_active) abandon(m);
    free_message(m);
}

static HOT void after_completion(struct call *call, bool succeeded) {
    clear(call->record);
    if (unlikely(!succeeded)) {
        for (int64_t i = 0; i < call->length; i++)
            if (handle_at(call->handles, i) != handle_at(ARG(requests), i))
                abandon_request(handle_at(call->handles, i), call->as_of);
        return;
    }
    if (!call->length) return;
    int64_t done = HAS(done) ? *(int *)ARG(done) : HAS(statuses) ? call->length : 1;
    for (int64_t i = 0; i < done; i++) {
        int64_t index = HAS(index) ? *(int *)ARG(index) : HAS(done) ? ((int *)ARG(indices))[i] : i;
        word status = HAS(statuses) ? ARG(statuses) + i * abi.status_size : ARG(status);
        if (index >= 0) complete(call, index, status);
    }
}

static HOT void after_cancel(struct call *call) {
    struct message *m = *request_link(handle_at(ARG(requests), 0), INT64_MAX);
    if (!m || !m->is_active || m->role != ROLE_SEND) return; // a receive's status will tell
    report(call, m, ROLE_CANCELLED);
    abandon(m);
}

// What has a number keeps it, since MPI still carries the operation out.
static HOT void after_request_free(struct call *call) {
    struct message *m = call->length ? take_request(call, 0, true) : NULL;
    if (m && m->is_active && m->role == ROLE_POSTED) abandon(m); // it may have been cancelled
    if (m) free_message(m);
}
