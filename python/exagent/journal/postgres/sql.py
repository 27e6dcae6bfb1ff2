"""The statements of the PostgreSQL store. `$.` stands for its schema.

Every write is one statement in a transaction of its own. So no lock is held while a client thinks,
or is frozen, and a pooler may hand out any connection for each.
"""

from exagent.journal.cas import TURN_GRACE_MS
from exagent.journal.store import NEVER, Head, Listing

NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
HEAD = ", ".join(["namespace", "id", *Listing._fields, *Head._fields[2:]])
SYNCHRONOUS = """set_config('synchronous_commit', CASE current_setting('synchronous_commit')
    WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)"""
"""Overrides, for one transaction, every setting that is weaker than `on`."""
FOR_A_WRITE = f"concat(set_config('lock_timeout', '3s', true), {SYNCHRONOUS})"
"""The settings for a write. A statement selects its keys from this, so it runs before any lock."""

COMMITS = "$.exagent_commits (head, revision, bytes, knows_format_2)"
REQUEST = "r ->> 0, r ->> 1, r ->> 2, decode(r ->> 3, 'hex')"
"""The columns of a request, from the array that `swap.request_arrays` makes of it."""

SWAP = "SELECT $.exagent_swap($1, $2, $3, $4, knows_format_2 => true)"
SWAP_AS_TEXT = "SELECT $.exagent_swap(%s, %b, %s, %s, knows_format_2 => true)::text"

STORED_FORMAT = "SELECT coalesce(max(format), 0) FROM $.exagent_format"

KEYS = "unnest(%b::text[], %b::text[], %b::bigint[]) WITH ORDINALITY AS k (ns, key, wanted, n)"
HEADS = f"""
SELECT n, (SELECT bytes FROM $.exagent_commits WHERE head = number AND revision = wanted),
    number, {HEAD}
FROM {KEYS}, LATERAL (SELECT * FROM $.exagent_heads WHERE (namespace, id) = (ns, key) LIMIT 1) AS h
"""

# One statement is one snapshot. The head comes first, with no commit.
READ = f"""
WITH h AS (SELECT * FROM $.exagent_heads WHERE namespace = %(namespace)s AND id = %(id)s)
SELECT 0 AS revision, NULL, (
    SELECT json_agg(r)
    FROM (SELECT number, {HEAD.replace("tip", "encode(tip, 'hex') AS tip")} FROM h) AS r
)
UNION ALL
SELECT revision, bytes, NULL FROM $.exagent_commits
WHERE head = (SELECT number FROM h) AND revision > %(after)s
ORDER BY revision
"""

RENEW = f"""
WITH locked AS (
    SELECT number, n, ms FROM json_to_recordset((SELECT %(leases)s::json FROM {FOR_A_WRITE}))
        AS l (n int, ns text, key text, life text, who text, ms bigint),
    LATERAL (
        SELECT number FROM $.exagent_heads
        WHERE (namespace, id, lifetime, owner) = (ns, key, life, who) FOR NO KEY UPDATE
    ) AS h
)
UPDATE $.exagent_heads AS h SET lease_until = coalesce(%(now)s, {NOW}) + ms FROM locked
WHERE h.number = locked.number RETURNING n, h.number, {HEAD}
"""

FIND = "SELECT id FROM $.exagent_heads WHERE lifetime = %s AND namespace || '' = %s"
NUMBER = "SELECT number FROM $.exagent_heads WHERE namespace = %s AND id = %s"
RUNS = f"""
SELECT number, {HEAD} FROM $.exagent_heads
WHERE namespace = %(namespace)s AND status {{test}} %(status)s AND number < %(below)s
AND (%(name)s::text IS NULL OR name = %(name)s) AND (%(kind)s::text IS NULL OR kind = %(kind)s)
AND name <> ALL (%(other_than)s::text[])
AND CASE status WHEN 'waiting' THEN coalesce(alarm, {NEVER}) ELSE lease_until END <= %(movable_by)s
ORDER BY number DESC LIMIT %(limit)s
"""
# One seek of an index for each agent and status, however rare a match is.
_RUNS = "FROM $.exagent_heads WHERE kind = 'run' AND namespace = %(namespace)s"
RUNS_BY_AGE = f"""
WITH RECURSIVE names (one) AS (
    SELECT coalesce(%(name)s, (SELECT name {_RUNS} ORDER BY name LIMIT 1)) UNION ALL
    SELECT (SELECT name {_RUNS} AND name > one ORDER BY name LIMIT 1) FROM names
    WHERE one IS NOT NULL AND %(name)s::text IS NULL
)
SELECT number, {HEAD} FROM names, unnest(%(statuses)s::text[]) AS wanted, LATERAL (
    SELECT * {_RUNS} AND name = one AND status = wanted
    AND lifetime >= %(first)s AND lifetime < %(before)s
    ORDER BY lifetime DESC LIMIT %(limit)s
) AS h ORDER BY lifetime DESC LIMIT %(limit)s
"""
REQUESTS = """
SELECT id, kind, tool, body FROM $.exagent_requests
WHERE namespace = %(namespace)s AND id > %(after)s AND (%(run)s::text IS NULL OR run = %(run)s)
AND (%(kind)s::text IS NULL OR kind = %(kind)s) AND (%(tool)s::text IS NULL OR tool = %(tool)s)
ORDER BY id LIMIT %(limit)s
"""
ENTRIES = """
SELECT key, value FROM $.exagent_entries WHERE key > %(after)s AND key < %(before)s
AND (%(id)s::text IS NULL OR head = (
    SELECT number FROM $.exagent_heads WHERE namespace = %(namespace)s AND id = %(id)s
))
ORDER BY key LIMIT %(limit)s
"""
PUT_ENTRIES = f"""
SELECT count($.exagent_put_entries(number, %s::jsonb)) FROM (
    SELECT number FROM $.exagent_heads, {FOR_A_WRITE}
    WHERE (namespace, id, tip) = (%s, %s, %s) AND status <> 'pruned' FOR NO KEY UPDATE
) AS h
"""
STARTING_WITH = f"""
SELECT number, {HEAD} FROM $.exagent_heads
WHERE {{test}} = %s AND {{column}} >= %s AND {{column}} < %s
ORDER BY {{column}} LIMIT %s
"""
BACKLOG = """
SELECT namespace, count(*) FILTER (WHERE is_ready), count(*) FILTER (WHERE NOT is_ready) FROM (
    SELECT namespace, true AS is_ready FROM $.exagent_heads WHERE ready_at IS NOT NULL
    UNION ALL SELECT namespace, false FROM $.exagent_requests
) AS waiting GROUP BY 1 ORDER BY 1
"""


def _each_namespace(test: str, order: str = "namespace") -> str:
    """The namespaces that have such heads, with one seek of an index for each."""
    first = f"SELECT namespace FROM $.exagent_heads WHERE {test} {{}} ORDER BY {order} LIMIT 1"
    return f"""WITH RECURSIVE found (one) AS (
        ({first.format("")})
        UNION ALL SELECT namespace FROM found, LATERAL ({first.format("AND namespace > one")}) AS n
    ) SELECT one FROM found"""


NAMESPACES = _each_namespace("true")

# The cases of `cas.is_due`, each of which reads one range of an index, with their `cas.due_since`.
_DUE = (
    ("ready_at", "ready_at IS NOT NULL"),
    ("alarm", "alarm <= %(now)s"),
    (
        "updated_at",
        """status = 'running' AND (lease_until <= %(now)s OR split_part(owner, '/', 1) IN (
            SELECT name FROM $.exagent_processes WHERE dead_at IS NOT NULL
        ))""",
    ),
    (
        "updated_at",
        f"""status = 'busy' AND coalesce((
            SELECT status IN ('succeeded', 'failed', 'cancelled') FROM $.exagent_heads
            WHERE namespace = h.namespace AND id = h.link
        ), updated_at + {TURN_GRACE_MS} <= %(now)s)""",
    ),
)
_WANTED = """SELECT * FROM (
    SELECT number AS n, taken_until AS was, {0} AS since FROM $.exagent_heads AS h
    WHERE namespace = %(namespace)s AND (taken_until <= %(now)s OR %(ignores_holds)s)
    AND name = ANY (%(names)s) AND id <> ALL (%(skip)s::text[]) AND {1}
    ORDER BY {0}, number LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
) AS due"""
TAKE = f"""
WITH due AS (
    SELECT n, was FROM ({" UNION ALL ".join(_WANTED.format(*each) for each in _DUE)}) AS due
    GROUP BY n, was ORDER BY min(since), n LIMIT %(limit)s
)
UPDATE $.exagent_heads SET taken_until = %(now)s + %(hold_ms)s
WHERE number = ANY (ARRAY(SELECT n FROM due))
RETURNING number, {HEAD.replace("taken_until", "(SELECT was FROM due WHERE n = number)")}
""".replace("%(now)s", f"(SELECT coalesce(%(now)s, {NOW}))")
_SERVED = "(taken_until <= %(now)s OR %(ignores_holds)s) AND name = ANY (%(names)s)"
_FIRST = f"(SELECT true FROM $.exagent_heads WHERE {{0}} AND {_SERVED} ORDER BY {{1}} LIMIT 1)"
# While no alarm is due, this does not visit the namespaces that only have later ones.
DUE_NAMESPACES = f"""
SELECT one FROM ({_each_namespace("ready_at IS NOT NULL", "namespace, ready_at")}) AS ready
WHERE {_FIRST.format("namespace = one AND ready_at IS NOT NULL", "ready_at")}
UNION SELECT one FROM ({_each_namespace("alarm IS NOT NULL", "namespace, alarm")}) AS alarmed
WHERE {_FIRST.format("alarm <= %(now)s", "alarm")}
AND {_FIRST.format("namespace = one AND alarm <= %(now)s", "alarm")}
UNION SELECT namespace FROM $.exagent_heads AS h WHERE {_SERVED} AND {_DUE[2][1]}
UNION SELECT namespace FROM $.exagent_heads AS h WHERE {_SERVED} AND {_DUE[3][1]}
ORDER BY 1
""".replace("%(now)s", f"(SELECT coalesce(%(now)s, {NOW}))")

REMOVE = f"""
WITH locked AS (
    SELECT number, n
    FROM unnest((SELECT %(ns)b::text[] FROM {FOR_A_WRITE}), %(ids)b::text[], %(tips)b::bytea[])
        WITH ORDINALITY AS k (ns, key, was, n),
    LATERAL (
        SELECT number FROM $.exagent_heads WHERE (namespace, id, tip) = (ns, key, was) FOR UPDATE
    ) AS h
), emptied AS (
    DELETE FROM $.exagent_commits WHERE head = ANY (ARRAY(SELECT number FROM locked))
), gone AS (
    {{}} WHERE number = ANY (ARRAY(SELECT number FROM locked))
)
SELECT n FROM locked
"""
FORGET = REMOVE.format("DELETE FROM $.exagent_heads")
TOMBSTONE = REMOVE.format(
    "UPDATE $.exagent_heads SET status = 'pruned', reason = NULL, ready_at = NULL"
)

RESTORE = f"""
WITH head AS (
    INSERT INTO $.exagent_heads ({HEAD}, ready_at)
    SELECT {"%s, " * len(HEAD.split(","))} %s FROM {FOR_A_WRITE}
    ON CONFLICT DO NOTHING RETURNING number, namespace, id
), commits AS (
    INSERT INTO {COMMITS}
    SELECT number, n, bytes, NULL FROM head, unnest(%b::bytea[]) WITH ORDINALITY AS c (bytes, n)
), requests AS (
    INSERT INTO $.exagent_requests
    SELECT namespace, id, {REQUEST}
    FROM head, json_array_elements(%s::json) AS r
)
SELECT count($.exagent_put_entries(number, %s::jsonb)) FROM head
"""
