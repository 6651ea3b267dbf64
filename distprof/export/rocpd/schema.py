"""The tables of rocpd schema 3, and the views that readers query."""

from collections.abc import Iterator

VERSION = "3"

_TYPES = {"i": "INTEGER", "b": "BIGINT", "t": "TEXT", "r": "REAL", "j": "JSONB DEFAULT '{}'"}
_OWNER = "nid>info_node! pid>info_process!"
_SPAN = "start:b! end:b!"
# name:type or name>table, with ! for NOT NULL. Every table also starts with id and guid.
_TABLES = {
    "string": "string:t!",
    "info_node": """hash:b! machine_id:t! system_name:t hostname:t release:t version:t
        hardware_name:t domain_name:t""",
    "info_process": """nid>info_node! ppid:i pid:i! init:b fini:b start:b end:b command:t
        environment:j! extdata:j!""",
    "info_thread": """nid>info_node! ppid:i pid>info_process! tid:i! name:t start:b end:b
        extdata:j!""",
    "info_agent": f"""{_OWNER} type:t absolute_index:i logical_index:i type_index:i uuid:i name:t
        model_name:t vendor_name:t product_name:t user_name:t extdata:j!""",
    "info_queue": f"{_OWNER} name:t extdata:j!",
    "info_stream": f"{_OWNER} name:t extdata:j!",
    "info_pmc": f"""{_OWNER} agent_id>info_agent target_arch:t event_code:i instance_id:i name:t!
        symbol:t! description:t long_description:t component:t units:t value_type:t block:t
        expression:t is_constant:i is_derived:i extdata:j!""",
    "info_code_object": f"""{_OWNER} agent_id>info_agent uri:t load_base:b load_size:b
        load_delta:b storage_type:t extdata:j!""",
    "info_kernel_symbol": f"""{_OWNER} code_object_id>info_code_object! kernel_name:t
        display_name:t kernel_object:i kernarg_segment_size:i kernarg_segment_alignment:i
        group_segment_size:i private_segment_size:i sgpr_count:i arch_vgpr_count:i
        accum_vgpr_count:i extdata:j!""",
    "track": "nid>info_node! pid>info_process tid>info_thread name_id>string extdata:j!",
    "event": """category_id>string stack_id:i parent_stack_id:i correlation_id:i call_stack:j!
        line_info:j! extdata:j!""",
    "arg": "event_id>event! position:i! type:t! name:t! value:t extdata:j!",
    "pmc_event": "event_id>event pmc_id>info_pmc! value:r extdata:j",
    "region": f"{_OWNER} tid>info_thread! {_SPAN} name_id>string! event_id>event extdata:j!",
    "sample": "track_id>track! timestamp:b! event_id>event extdata:j!",
    "kernel_dispatch": f"""{_OWNER} tid>info_thread agent_id>info_agent!
        kernel_id>info_kernel_symbol! dispatch_id:i! queue_id>info_queue! stream_id>info_stream!
        {_SPAN} private_segment_size:i group_segment_size:i workgroup_size_x:i!
        workgroup_size_y:i! workgroup_size_z:i! grid_size_x:i! grid_size_y:i! grid_size_z:i!
        region_name_id>string event_id>event extdata:j!""",
    "memory_copy": f"""{_OWNER} tid>info_thread {_SPAN} name_id>string! dst_agent_id>info_agent
        dst_address:i src_agent_id>info_agent src_address:i size:i! queue_id>info_queue
        stream_id>info_stream region_name_id>string event_id>event extdata:j!""",
    "memory_allocate": f"""{_OWNER} tid>info_thread agent_id>info_agent type:t level:t {_SPAN}
        address:i size:i! queue_id>info_queue stream_id>info_stream event_id>event extdata:j!""",
}

_WHO = """JOIN rocpd_info_thread thread ON thread.id = it.tid
    JOIN rocpd_info_process process ON process.id = it.pid"""
_EVENT = """JOIN rocpd_event event ON event.id = {0}.event_id
    LEFT JOIN rocpd_string category ON category.id = event.category_id"""
_STACK = "event.stack_id, event.parent_stack_id, event.correlation_id AS corr_id"
_TIMES = 'it.start, it."end", it."end" - it.start AS duration'
_AGENT = """{0}.absolute_index AS {1}abs_index, {0}.logical_index AS {1}log_index,
    {0}.type_index AS {1}type_index, {0}.type AS {1}type"""
_DISPATCH = f"""FROM rocpd_kernel_dispatch it {_WHO} {_EVENT.format("it")}
    JOIN rocpd_info_agent agent ON agent.id = it.agent_id
    JOIN rocpd_info_kernel_symbol symbol ON symbol.id = it.kernel_id
    JOIN rocpd_string region ON region.id = it.region_name_id"""
_REGISTERS = "symbol.arch_vgpr_count AS vgpr_count, symbol.accum_vgpr_count, symbol.sgpr_count"
_QUEUES = """LEFT JOIN rocpd_info_queue queue ON queue.id = it.queue_id
    LEFT JOIN rocpd_info_stream stream ON stream.id = it.stream_id"""

_VIEWS = {
    "pmc_info": """SELECT it.id, it.guid, it.nid, process.pid,
        agent.absolute_index AS agent_abs_index, it.is_constant, it.is_derived, it.name,
        it.description, it.block, it.expression
        FROM rocpd_info_pmc it JOIN rocpd_info_agent agent ON agent.id = it.agent_id
        JOIN rocpd_info_process process ON process.id = it.pid""",
    "samples": f"""SELECT sample.id, sample.guid, category.string AS category, name.string AS name,
        it.nid, process.pid, thread.tid, sample.timestamp, sample.event_id, {_STACK},
        event.extdata, event.call_stack, event.line_info
        FROM rocpd_sample sample JOIN rocpd_track it ON it.id = sample.track_id {_WHO}
        {_EVENT.format("sample")} JOIN rocpd_string name ON name.id = it.name_id""",
    "regions": f"""SELECT it.id, it.guid, category.string AS category, name.string AS name, it.nid,
        process.pid, thread.tid, {_TIMES}, it.event_id, {_STACK}, event.extdata, event.call_stack,
        event.line_info FROM rocpd_region it {_WHO} {_EVENT.format("it")}
        JOIN rocpd_string name ON name.id = it.name_id""",
    "kernels": f"""SELECT it.id, it.guid, thread.tid, category.string AS category,
        region.string AS region, symbol.display_name AS name, it.nid, process.pid,
        {_AGENT.format("agent", "agent_")}, symbol.code_object_id, it.kernel_id, it.dispatch_id,
        it.stream_id, it.queue_id, queue.name AS queue, stream.name AS stream, {_TIMES},
        grid_size_x AS grid_x, grid_size_y AS grid_y, grid_size_z AS grid_z,
        workgroup_size_x AS workgroup_x, workgroup_size_y AS workgroup_y,
        workgroup_size_z AS workgroup_z, it.group_segment_size AS lds_size,
        it.private_segment_size AS scratch_size, {_REGISTERS},
        symbol.group_segment_size AS static_lds_size,
        symbol.private_segment_size AS static_scratch_size, {_STACK} {_DISPATCH} {_QUEUES}""",
    "top_kernels": """SELECT name, count(*) AS total_calls, sum(duration) / 1e3 AS total_duration,
        avg(duration) / 1e3 AS average,
        100.0 * sum(duration) / (SELECT sum(duration) FROM kernels) AS percentage
        FROM kernels GROUP BY name ORDER BY total_duration DESC""",
    "counters_collection": f"""SELECT min(reading.id) AS id, it.guid, it.dispatch_id, it.kernel_id,
        it.event_id, event.correlation_id, event.stack_id, event.parent_stack_id, process.pid,
        thread.tid, it.agent_id, {_AGENT.format("agent", "agent_")}, it.queue_id,
        grid_size_x, grid_size_y, grid_size_z, grid_size_x * grid_size_y * grid_size_z AS grid_size,
        symbol.display_name AS kernel_name, region.string AS kernel_region,
        workgroup_size_x, workgroup_size_y, workgroup_size_z,
        workgroup_size_x * workgroup_size_y * workgroup_size_z AS workgroup_size,
        it.group_segment_size AS lds_block_size, it.private_segment_size AS scratch_size,
        {_REGISTERS}, pmc.name AS counter_name, pmc.symbol AS counter_symbol, pmc.component,
        pmc.description, pmc.block, pmc.expression, pmc.value_type, pmc.id AS counter_id,
        sum(reading.value) AS value, it.start, it."end", pmc.is_constant, pmc.is_derived,
        it."end" - it.start AS duration, category.string AS category, it.nid, event.extdata,
        symbol.code_object_id {_DISPATCH}
        JOIN rocpd_pmc_event reading ON reading.event_id = it.event_id
        JOIN rocpd_info_pmc pmc ON pmc.id = reading.pmc_id GROUP BY it.id, pmc.id""",
    "memory_copies": f"""SELECT it.id, it.guid, category.string AS category, it.nid, process.pid,
        thread.tid, {_TIMES}, name.string AS name, region.string AS region_name, it.stream_id,
        it.queue_id, stream.name AS stream_name, queue.name AS queue_name, it.size,
        target.name AS dst_device, {_AGENT.format("target", "dst_agent_")}, it.dst_address,
        source.name AS src_device, {_AGENT.format("source", "src_agent_")}, it.src_address,
        {_STACK} FROM rocpd_memory_copy it {_WHO} {_EVENT.format("it")} {_QUEUES}
        JOIN rocpd_string name ON name.id = it.name_id
        LEFT JOIN rocpd_string region ON region.id = it.region_name_id
        JOIN rocpd_info_agent target ON target.id = it.dst_agent_id
        JOIN rocpd_info_agent source ON source.id = it.src_agent_id""",
}


def statements(guid: str, suffix: str) -> Iterator[str]:
    """`suffix` ends the name of each table. A view has the name without it."""
    yield f"""CREATE TABLE rocpd_metadata{suffix}
        (id INTEGER NOT NULL PRIMARY KEY, tag TEXT NOT NULL, value TEXT NOT NULL)"""
    for table, spec in _TABLES.items():
        columns = ["id INTEGER NOT NULL PRIMARY KEY", f"guid TEXT DEFAULT '{guid}' NOT NULL"]
        columns += (_column(word, suffix) for word in spec.split())
        yield f"CREATE TABLE rocpd_{table}{suffix} ({', '.join(columns)})"
    for table in ("metadata", *_TABLES):
        yield f"CREATE VIEW rocpd_{table} AS SELECT * FROM rocpd_{table}{suffix}"
    for view, query in _VIEWS.items():
        yield f"CREATE VIEW {view} AS {query}"


def _column(word: str, suffix: str) -> str:
    name, refers, kind = word.rstrip("!").partition(">" if ">" in word else ":")
    sql = f"INTEGER REFERENCES rocpd_{kind}{suffix} (id)" if refers == ">" else _TYPES[kind]
    return f'"{name}" {sql}{" NOT NULL" * word.endswith("!")}'
