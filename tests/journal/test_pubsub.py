import asyncio
import tracemalloc
from contextlib import closing

from exagent.journal import MemoryPubSub
from exagent.journal.postgres import PostgresStore
from tests.support import until


def test_each_subscriber_of_a_topic_gets_its_messages_blocking_or_async():
    hub = MemoryPubSub()

    async def read(subscription):
        return [message async for message in subscription]

    with hub.subscribe("a") as first, hub.subscribe("a") as second, hub.subscribe("b") as other:
        for n in range(3):
            hub.publish("a", n)
    hub.publish("a", "late")
    assert (list(first), asyncio.run(read(second)), list(other)) == ([0, 1, 2], [0, 1, 2], [])


def test_a_subscriber_that_never_reads_costs_bounded_memory():
    hub = MemoryPubSub()
    with hub.subscribe("a", buffer=100) as idle:
        tracemalloc.start()
        for n in range(50_000):
            hub.publish("a", f"{n:1000}")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    kept = list(idle)
    assert (peak < 200_000, int(kept[-1]), idle.dropped + len(kept)) == (True, 49_999, 50_000)


def test_postgresql_carries_messages_between_processes_and_outlives_its_connections(postgres):
    url = postgres.url()
    with closing(PostgresStore(url)) as here, closing(PostgresStore(url)) as there:

        def arrives(message):
            here.pubsub.publish("topic", "x" * 9000)
            here.pubsub.publish("topic", message)
            return message in asyncio.run(far.batch(0.2))

        with there.pubsub.subscribe("topic") as far:
            until(lambda: arrives({"text": "Zoë'); --"}))
            postgres.sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE application_name = 'exagent'"
            )
            until(lambda: arrives("again"))
