"""The tables and statements of the PostgreSQL store. `$.` stands for its schema.

Every write is one statement in a transaction of its own. So no lock is held while a client thinks,
or is frozen, and a pooler may hand out any connection for each.
"""

from exagent._native import FORMAT
from exagent.journal.cas import TURN_GRACE_MS
from exagent.journal.store import Head, Listing

NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
HEAD = ", ".join(["namespace", "id", *Listing._fields, *Head._fields[2:]])
IMPATIENT = "set_config('lock_timeout', '5s', true)"
"""A statement takes its keys by way of this, so that it is set before any of them is locked."""

# The facts of one change, in `exagent_swap`.
HEAD_NUMBER, LEASE_SEEN, GUEST, REVISION, FENCE, LEASE, UPDATED, START, SIZE = (
    f"f[{n}]" for n in range(1, 10)
)

_COMMIT = f"""INSERT INTO $.exagent_commits
                SELECT number, {REVISION}, substr(bytes, {START}::int + 2 * tips, {SIZE}::int)"""
_REQUEST = "r ->> 0, r ->> 1, r ->> 2, decode(r ->> 3, 'hex')"

SCHEMA = f"""
CREATE TABLE $.exagent_format AS SELECT {FORMAT} AS format;

CREATE TABLE $.exagent_heads (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    lifetime text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    status text COLLATE "C" NOT NULL,
    reason text,
    pending bigint NOT NULL,
    alarm bigint,
    owner text,
    link text COLLATE "C",
    created_at bigint NOT NULL,
    tip bytea NOT NULL,
    revision bigint NOT NULL,
    fence bigint NOT NULL,
    lease_until bigint NOT NULL,
    guest_until bigint NOT NULL,
    updated_at bigint NOT NULL,
    taken_until bigint NOT NULL,
    UNIQUE (namespace, id)
) WITH (fillfactor = 80);
CREATE INDEX ON $.exagent_heads (lifetime);
CREATE INDEX ON $.exagent_heads (namespace, number);
CREATE INDEX ON $.exagent_heads (namespace, status, number);
CREATE INDEX ON $.exagent_heads (namespace, alarm) WHERE alarm IS NOT NULL;

CREATE TABLE $.exagent_commits (
    head bigint REFERENCES $.exagent_heads,
    revision bigint,
    bytes bytea NOT NULL,
    PRIMARY KEY (head, revision)
);

CREATE TABLE $.exagent_requests (
    namespace text COLLATE "C",
    run text COLLATE "C" NOT NULL,
    id text COLLATE "C",
    kind text NOT NULL,
    tool text,
    body bytea NOT NULL,
    PRIMARY KEY (namespace, id)
);
CREATE INDEX ON $.exagent_requests (namespace, run, id);

-- Makes each change if its head is still as the client saw it. Gives the number of each head, or 0
-- where it was not, and then the time. The changes come in the order of their keys.
--   facts   nine for each: the head's number, or 0 to create it; its lease_until and guest_until as
--           seen; its new revision, fence, lease_until and updated_at; where its bytes start; and
--           the size of its commit. With no commit, it only sets guest_until.
--   bytes   for each: the tip as seen, the new tip and the commit
--   extras  by position, for the few that also change the listing or the requests
CREATE FUNCTION $.exagent_swap(facts bigint[], bytes bytea, tips int, extras jsonb) RETURNS bigint[]
LANGUAGE plpgsql SET lock_timeout = '5s' SET enable_seqscan = off AS $body$
#variable_conflict use_variable
DECLARE
    heads bigint[];
    n bigint;
    f bigint[];
    extra jsonb;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    FOREACH f SLICE 1 IN ARRAY facts LOOP
        IF extras IS NOT NULL THEN
            extra := extras -> coalesce(cardinality(heads), 0)::text;
        END IF;
        IF {HEAD_NUMBER} = 0 THEN
            WITH made AS (
                INSERT INTO $.exagent_heads ({HEAD}) SELECT
                    {", ".join(["namespace", "id", *Listing._fields])},
                    {UPDATED}, substr(bytes, {START}::int + tips, tips),
                    {REVISION}, {FENCE}, {LEASE}, 0, {UPDATED}, 0
                FROM jsonb_populate_record(NULL::$.exagent_heads, extra -> 'listing')
                ON CONFLICT DO NOTHING RETURNING number
            ) {_COMMIT} FROM made RETURNING head INTO n;
        ELSIF {SIZE} = 0 THEN
            UPDATE $.exagent_heads SET guest_until = {GUEST} WHERE number = {HEAD_NUMBER}
            RETURNING number INTO n;
        ELSE
            WITH moved AS (
                UPDATE $.exagent_heads SET tip = substr(bytes, {START}::int + tips, tips),
                    revision = {REVISION}, fence = {FENCE}, lease_until = {LEASE},
                    updated_at = {UPDATED}, guest_until = 0, taken_until = 0
                WHERE number = {HEAD_NUMBER} AND tip = substr(bytes, {START}::int, tips)
                    AND lease_until = {LEASE_SEEN} AND guest_until = {GUEST} AND status <> 'pruned'
                RETURNING number
            ) {_COMMIT} FROM moved RETURNING head INTO n;
        END IF;
        IF extra IS NOT NULL THEN
            IF {HEAD_NUMBER} > 0 AND extra ? 'listing' THEN
                UPDATE $.exagent_heads AS h
                SET {", ".join(f"{field} = l.{field}" for field in Listing._fields[3:])}
                FROM jsonb_populate_record(NULL::$.exagent_heads, extra -> 'listing') AS l
                WHERE h.number = n;
            END IF;
            IF n IS NOT NULL AND extra ? 'ended' THEN
                DELETE FROM $.exagent_requests WHERE namespace = extra #>> '{{key,0}}'
                    AND id = ANY (ARRAY(SELECT jsonb_array_elements_text(extra -> 'ended')));
                INSERT INTO $.exagent_requests
                SELECT extra #>> '{{key,0}}', extra #>> '{{key,1}}', {_REQUEST}
                FROM jsonb_array_elements(extra -> 'raised') AS r;
            END IF;
        END IF;
        heads := heads || coalesce(n, 0);
    END LOOP;
    RETURN heads || {NOW};
END
$body$;
"""

SWAP = "SELECT $.exagent_swap($1, $2, $3, $4)"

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
    SELECT number, n, ms FROM json_to_recordset((SELECT %(leases)s::json FROM {IMPATIENT}))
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
ORDER BY number DESC LIMIT %(limit)s
"""
REQUESTS = """
SELECT id, kind, tool, body FROM $.exagent_requests
WHERE namespace = %(namespace)s AND id > %(after)s AND (%(run)s::text IS NULL OR run = %(run)s)
AND (%(kind)s::text IS NULL OR kind = %(kind)s) AND (%(tool)s::text IS NULL OR tool = %(tool)s)
ORDER BY id LIMIT %(limit)s
"""
NAMESPACES = "SELECT DISTINCT namespace FROM $.exagent_heads ORDER BY 1"

# The cases of `cas.is_due`, each of which reads one range of an index.
_DUE = (
    "status = 'ready' ORDER BY number",
    "alarm <= %(now)s ORDER BY alarm",
    "status = 'running' AND lease_until <= %(now)s",
    f"""status = 'busy' AND coalesce((
        SELECT status IN ('succeeded', 'failed', 'cancelled') FROM $.exagent_heads
        WHERE namespace = h.namespace AND id = h.link
    ), updated_at + {TURN_GRACE_MS} <= %(now)s)""",
)
_WANTED = """SELECT number FROM (
    SELECT number FROM $.exagent_heads AS h WHERE namespace = %(namespace)s
    AND taken_until <= %(now)s AND name = ANY (%(names)s) AND id <> ALL (%(skip)s::text[]) AND {}
    LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
) AS due"""
TAKE = f"""
UPDATE $.exagent_heads SET taken_until = %(now)s + %(hold_ms)s WHERE number = ANY (ARRAY(
    {" UNION ".join(map(_WANTED.format, _DUE))} ORDER BY number LIMIT %(limit)s
)) RETURNING number, {HEAD}
"""

REMOVE = f"""
WITH locked AS (
    SELECT number, n
    FROM unnest((SELECT %(ns)b::text[] FROM {IMPATIENT}), %(ids)b::text[], %(tips)b::bytea[])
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
TOMBSTONE = REMOVE.format("UPDATE $.exagent_heads SET status = 'pruned', reason = NULL")

RESTORE = f"""
WITH head AS (
    INSERT INTO $.exagent_heads ({HEAD}) VALUES ({", ".join(["%s"] * len(HEAD.split(",")))})
    ON CONFLICT DO NOTHING RETURNING number, namespace, id
), commits AS (
    INSERT INTO $.exagent_commits
    SELECT number, n, bytes FROM head, unnest(%b::bytea[]) WITH ORDINALITY AS c (bytes, n)
), requests AS (
    INSERT INTO $.exagent_requests
    SELECT namespace, id, {_REQUEST}
    FROM head, json_array_elements(%s::json) AS r
)
SELECT count(*) FROM head
"""
