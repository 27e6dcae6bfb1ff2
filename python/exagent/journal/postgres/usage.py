"""The tables, functions and statements for runs' summaries and the totals of usage.

One key may have several rows, which are summed when they are read. A commit adds to a row that
nobody has locked, or else makes another, so that runs never wait for each other here.
"""

from exagent.journal.postgres.sql import FOR_A_WRITE
from exagent.journal.store import COUNTS, Tally, UsageKey, UsageQuery
from exagent.values.normalise import Json

KEY = ", ".join(UsageKey._fields)
_COLUMNS = f"{KEY}, {', '.join(COUNTS)}"
_GIVEN_KEY = "c ->> 0, (c -> 1)::bigint, c ->> 2, c ->> 3, c ->> 4, c ->> 5"
_GIVEN = {count: f"(c -> {n})::bigint" for n, count in enumerate(COUNTS, len(UsageKey._fields))}

TABLES = f"""
CREATE TABLE $.exagent_summaries (
    namespace text COLLATE "C",
    lifetime text COLLATE "C",
    summary bytea NOT NULL,
    PRIMARY KEY (namespace, lifetime)
);
CREATE TABLE $.exagent_usage (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    label text COLLATE "C" NOT NULL,
    day bigint NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    value text COLLATE "C" NOT NULL,
    {", ".join(f"{count} bigint NOT NULL" for count in COUNTS)}
) WITH (fillfactor = 70);
CREATE INDEX ON $.exagent_usage ({KEY});

-- A tally is an array of a namespace, a lifetime, a summary and then its changes.
CREATE FUNCTION $.exagent_tally(tally jsonb) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE
    c jsonb;
    free bigint;
BEGIN
    INSERT INTO $.exagent_summaries
    VALUES (tally ->> 0, tally ->> 1, convert_to(tally ->> 2, 'UTF8'))
    ON CONFLICT (namespace, lifetime) DO UPDATE SET summary = excluded.summary;
    FOR n IN 3 .. jsonb_array_length(tally) - 1 LOOP
        c := tally -> n;
        SELECT number INTO free FROM $.exagent_usage WHERE ({KEY}) = ({_GIVEN_KEY})
        LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
        IF FOUND THEN
            UPDATE $.exagent_usage
            SET {", ".join(f"{count} = {count} + {given}" for count, given in _GIVEN.items())}
            WHERE number = free;
        ELSE
            INSERT INTO $.exagent_usage ({_COLUMNS})
            VALUES ({_GIVEN_KEY}, {", ".join(_GIVEN.values())});
        END IF;
    END LOOP;
    RETURN true;
END
$body$;

-- After taking something away, this merges the rows of each key, and keeps none that is empty.
CREATE FUNCTION $.exagent_retally(expected bytea, tally jsonb) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE
    c jsonb;
BEGIN
    IF expected IS NULL THEN
        INSERT INTO $.exagent_summaries VALUES (tally ->> 0, tally ->> 1, '')
        ON CONFLICT DO NOTHING;
        RETURN CASE WHEN FOUND THEN $.exagent_tally(tally) ELSE false END;
    END IF;
    PERFORM FROM $.exagent_summaries
    WHERE (namespace, lifetime, summary) = (tally ->> 0, tally ->> 1, expected) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM $.exagent_tally(tally);
    FOR n IN 3 .. jsonb_array_length(tally) - 1 LOOP
        c := tally -> n;
        WITH gone AS (DELETE FROM $.exagent_usage WHERE ({KEY}) = ({_GIVEN_KEY}) RETURNING *)
        INSERT INTO $.exagent_usage ({_COLUMNS})
        SELECT {KEY}, {", ".join(f"sum({count})" for count in COUNTS)} FROM gone GROUP BY {KEY}
        HAVING {" OR ".join(f"sum({count}) <> 0" for count in COUNTS[:-2])}
            OR sum(microdollars) * 1000000 + sum(picodollars) <> 0;
    END LOOP;
    RETURN true;
END
$body$;
"""
RETALLY = f"SELECT $.exagent_retally(%s::bytea, %s::jsonb) FROM {FOR_A_WRITE}"
SUMMARIES = """
SELECT lifetime, summary FROM unnest(%b::text[]) AS wanted,
LATERAL (SELECT * FROM $.exagent_summaries WHERE (namespace, lifetime) = (%s, wanted) LIMIT 1) AS s
"""
SUMMARIES_AFTER = """
SELECT * FROM $.exagent_summaries WHERE (namespace, lifetime) > (%s, %s) ORDER BY 1, 2 LIMIT %s
"""


def as_array(tally: Tally) -> Json:
    changes = (key + counts for key, counts in tally.changes)
    return [tally.namespace, tally.lifetime, tally.summary.decode(), *changes]


def sums(query: UsageQuery) -> str:
    by = [UsageKey._fields[UsageKey._fields.index(field)] for field in query.by]
    return f"""
    SELECT {", ".join([*by, *(f"sum({count})::bigint" for count in COUNTS)])} FROM $.exagent_usage
    WHERE label = %(label)s AND day BETWEEN %(first_day)s AND %(last_day)s
    AND (%(value)s::text IS NULL OR value = %(value)s)
    AND (%(only)s::text[] IS NULL OR namespace = ANY (%(only)s::text[]))
    GROUP BY {", ".join(by) or "label"}
    """
