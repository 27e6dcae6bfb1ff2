"""The tables and functions of the PostgreSQL store, as the steps from each format to the next."""

from exagent._native import FORMAT
from exagent.journal.postgres import usage
from exagent.journal.postgres.sql import COMMITS, HEAD, NOW, REQUEST, SYNCHRONOUS
from exagent.journal.store import Listing

FORMAT_1 = """
CREATE TABLE $.exagent_format AS SELECT 1 AS format;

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
"""

FORMAT_2 = """
ALTER TABLE $.exagent_format ADD COLUMN channel uuid DEFAULT gen_random_uuid();

CREATE TABLE $.exagent_entries (
    key text COLLATE "C" PRIMARY KEY,
    head bigint NOT NULL,
    value bytea NOT NULL
);
CREATE INDEX ON $.exagent_entries (head);

-- This is the lease_until of a record that is ready. An index on that column itself would have to
-- be updated by every commit.
ALTER TABLE $.exagent_heads ADD COLUMN ready_at bigint;
UPDATE $.exagent_heads SET ready_at = lease_until WHERE status = 'ready';
CREATE INDEX ON $.exagent_heads (namespace, ready_at, number) WHERE ready_at IS NOT NULL;
CREATE INDEX ON $.exagent_heads (namespace, name, status, lifetime) WHERE kind = 'run';
-- These two serve a worker for all namespaces.
CREATE INDEX ON $.exagent_heads (alarm) WHERE alarm IS NOT NULL;
CREATE INDEX ON $.exagent_heads (status) WHERE status IN ('running', 'busy');

CREATE TABLE $.exagent_processes (
    name text COLLATE "C" PRIMARY KEY,
    host text NOT NULL,
    pid bigint NOT NULL,
    lease_ms bigint NOT NULL,
    serves text NOT NULL,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    dead_at bigint,
    declared_by text,
    boot text,
    lock_file text
);

-- A record's entries go with its commits, even if it is an older process that prunes it.
CREATE FUNCTION $.exagent_drop_entries() RETURNS trigger LANGUAGE plpgsql AS $body$
BEGIN
    DELETE FROM $.exagent_entries
    WHERE head = ANY (ARRAY(SELECT head FROM gone WHERE revision = 1));
    RETURN NULL;
END
$body$;
CREATE TRIGGER drop_entries AFTER DELETE ON $.exagent_commits REFERENCING OLD TABLE AS gone
FOR EACH STATEMENT EXECUTE FUNCTION $.exagent_drop_entries();

-- Each of the entries is a pair of a key and a value in hex. One with no value is removed.
CREATE FUNCTION $.exagent_put_entries(number bigint, entries jsonb) RETURNS boolean
LANGUAGE sql AS $body$
    DELETE FROM $.exagent_entries
    WHERE key = ANY (ARRAY(SELECT e ->> 0 FROM jsonb_array_elements(entries) AS e));
    INSERT INTO $.exagent_entries SELECT e ->> 0, number, decode(e ->> 1, 'hex')
    FROM jsonb_array_elements(entries) AS e WHERE e ->> 1 IS NOT NULL;
    SELECT true;
$body$;

-- An older process does not name this column, so its commits get the default, which raises. That
-- costs a newer one nothing, and also stops a statement that was waiting for the migration's lock.
-- Each later format adds such a column. Format 1 takes most other error codes for damage.
CREATE FUNCTION $.exagent_refuse_older() RETURNS boolean LANGUAGE plpgsql AS $body$
BEGIN
    RAISE insufficient_privilege USING CONSTRAINT = 'exagent_format',
        MESSAGE = 'A later exagent has migrated this database. Upgrade this process.';
END
$body$;
ALTER TABLE $.exagent_commits ADD COLUMN knows_format_2 boolean;
ALTER TABLE $.exagent_commits ALTER COLUMN knows_format_2 SET DEFAULT $.exagent_refuse_older();

"""
SHARE_TABLES = """
-- Whoever migrates, the new tables have the owner and the grants of the old ones.
DO $body$
DECLARE
    model pg_class := (SELECT c FROM pg_class AS c WHERE oid = '$.exagent_requests'::regclass);
    given record;
    new regclass;
BEGIN
    FOREACH new IN ARRAY ARRAY[
        '$.exagent_entries', '$.exagent_processes', '$.exagent_summaries', '$.exagent_usage'
    ]::regclass[] LOOP
        EXECUTE format('ALTER TABLE %s OWNER TO %s', new, model.relowner::regrole);
        FOR given IN SELECT * FROM aclexplode(model.relacl) LOOP
            EXECUTE format(
                'GRANT %s ON %s TO %s', given.privilege_type, new,
                coalesce(nullif(given.grantee, 0)::regrole::text, 'PUBLIC')
            );
        END LOOP;
    END LOOP;
END
$body$;
"""

STEPS = (FORMAT_1, FORMAT_2 + usage.TABLES + SHARE_TABLES)

# The facts of one change, in the swap function.
HEAD_NUMBER, LEASE_SEEN, GUEST, REVISION, FENCE, LEASE, UPDATED, START, SIZE = (
    f"f[{n}]" for n in range(1, 10)
)

_COMMIT = f"""INSERT INTO {COMMITS}
    SELECT number, {REVISION}, substr(bytes, {START}::int + 2 * tips, {SIZE}::int), NULL"""

SWAP_FUNCTION = f"""
-- Makes each change if its head is still as the client saw it. Gives the number of each head, or 0
-- where it was not, and then the time. The changes come in the order of their keys.
--   facts   nine for each: the head's number, or 0 to create it; its lease_until and guest_until as
--           seen; its new revision, fence, lease_until and updated_at; where its bytes start; and
--           the size of its commit. With no commit, it only sets guest_until.
--   bytes   for each: the tip as seen, the new tip and the commit
--   extras  by position, for the few that also change the listing, requests, entries or usage
-- The last parameter only tells this function from that of an earlier format.
CREATE FUNCTION $.exagent_swap(
    facts bigint[], bytes bytea, tips int, extras jsonb, knows_format_2 boolean
) RETURNS bigint[] LANGUAGE plpgsql SET lock_timeout = '3s' SET enable_seqscan = off AS $body$
#variable_conflict use_variable
DECLARE
    heads bigint[];
    n bigint;
    f bigint[];
    extra jsonb;
BEGIN
    IF current_setting('synchronous_commit') <> 'on' THEN
        PERFORM {SYNCHRONOUS};
    END IF;
    FOREACH f SLICE 1 IN ARRAY facts LOOP
        IF extras IS NOT NULL THEN
            extra := extras -> coalesce(cardinality(heads), 0)::text;
        END IF;
        IF {HEAD_NUMBER} = 0 THEN
            WITH made AS (
                INSERT INTO $.exagent_heads ({HEAD}, ready_at) SELECT
                    {", ".join(["namespace", "id", *Listing._fields])},
                    {UPDATED}, substr(bytes, {START}::int + tips, tips),
                    {REVISION}, {FENCE}, {LEASE}, 0, {UPDATED}, 0,
                    CASE status WHEN 'ready' THEN {LEASE} END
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
                SET {", ".join(f"{field} = l.{field}" for field in Listing._fields[3:])},
                    ready_at = CASE l.status WHEN 'ready' THEN {LEASE} END
                FROM jsonb_populate_record(NULL::$.exagent_heads, extra -> 'listing') AS l
                WHERE h.number = n;
            END IF;
            IF n IS NOT NULL AND extra ? 'ended' THEN
                DELETE FROM $.exagent_requests WHERE namespace = extra #>> '{{key,0}}'
                    AND id = ANY (ARRAY(SELECT jsonb_array_elements_text(extra -> 'ended')));
                INSERT INTO $.exagent_requests
                SELECT extra #>> '{{key,0}}', extra #>> '{{key,1}}', {REQUEST}
                FROM jsonb_array_elements(extra -> 'raised') AS r;
            END IF;
            IF n IS NOT NULL AND extra ? 'entries' THEN
                PERFORM $.exagent_put_entries(n, extra -> 'entries');
            END IF;
            IF n IS NOT NULL AND extra ? 'tally' THEN
                PERFORM $.exagent_tally(extra -> 'tally');
            END IF;
        END IF;
        heads := heads || coalesce(n, 0);
    END LOOP;
    RETURN heads || {NOW};
END
$body$;
"""

GRANT_FUNCTIONS = """
-- Whoever could call an earlier swap function can call the new functions.
DO $body$
DECLARE
    swap regprocedure := '$.exagent_swap(bigint[], bytea, int, jsonb, boolean)';
    role text;
BEGIN
    FOR role IN
        SELECT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
        FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
        WHERE proname = 'exagent_swap' AND oid <> swap
        AND pronamespace = (SELECT pronamespace FROM pg_proc WHERE oid = swap)
    LOOP
        EXECUTE format(
            'GRANT EXECUTE ON FUNCTION %s, $.exagent_put_entries, $.exagent_tally, '
            '$.exagent_retally TO %s', swap, role
        );
    END LOOP;
END
$body$;
"""


def upgrade(format: int) -> str:
    """The statements that lead from this format to the present one. An empty schema has format 0.

    An earlier format's swap function stays, so that an older process is told why it cannot commit.
    """
    # The highest row counts. An UPDATE would fail where all tables are published for replication.
    mark = f"INSERT INTO $.exagent_format VALUES ({FORMAT})"
    return "".join([*STEPS[format:], SWAP_FUNCTION, GRANT_FUNCTIONS, mark])
