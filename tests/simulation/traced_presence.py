"""Each process of any world, told as the steps of `presence.pml`."""

from tests.simulation.traced import TimedTrace


def presence_traces(world):
    processes, declared = {}, set()
    for ms, what, process, facts in world.notes:
        method, result = facts.get("method"), facts.get("result")
        if method == "announce":
            told = processes.setdefault(process.name, TimedTrace(ms))
            told.step(ms, "Send")
            told.step(ms, "Store", view=int(not result))
            told.step(ms, "Hear")
        elif what == "called":
            processes.setdefault(process.name, TimedTrace(ms)).step(ms, "Start")
        elif method == "declare_dead" and result and result.declared_by:
            name = facts["args"][0]
            if name not in declared:
                processes[name].step(ms, "Declare")
            declared.add(name)
    return [each.trace for each in processes.values()]
