/* One write, from its run's first commit to its last.
 *
 * Owners decide on the journal as they last read it, and commit by compare-and-swap. They crash,
 * lose requests and acknowledgements, leave, and are taken over while alive, which is all that a
 * freeze past the lease comes to. The write runs on a thread that nothing can stop, and may land
 * after that thread has ended. A reconciler and a person look at the world; the person may cancel,
 * and may retry the run if it has failed. A cancel of a failed run only rules that out.
 *
 * Guests (the person, and former owners with something to report) commit in one step: a guest's
 * commit permits no IO, so a lost race or acknowledgement only makes it try again.
 *
 * This model has no clock, so that owners can race in full. start.pml shows when an owner may start a
 * call that it has cleared, and call.pml that no write is in transit once `settle` has passed.
 *
 * Broken variants:
 *     EARLY_NOT_DONE at_most_once
 *     IO_BEFORE_ACK  intent_first
 *     NO_FENCE       one_owner
 *     NO_REVISION    sequence
 *     GUESSES_DONE   no_invention
 *     IGNORES_CANCEL final
 *     NO_RECEIPT     live
 */

#ifndef FAULTS
#define FAULTS 3
#endif
#include "steps.h"

/* In a trace the operator's process may claim too, to close a cancelled run whose owner is gone. */
#ifdef TRACE
#define OWNERS 3
#else
#define OWNERS 2
#endif

mtype:action = {
    Claim, Finish, TimeOut, FinishLook, Wake, Commit, Replay, Refuse, Acknowledge, LoseRequest, LoseAck,
    Leave, Crash, Report, ReportTimeOut, ReportLook, Release, Start, Land, Return, Raise, Decline, Send,
    StartLook, Find, Arrive, Vanish, Look, Resolve, OwnersDied, Cancel, Retry
};

/* The run, as the journal tells it. */
#define ABSENT 0
#define READY 1
#define RUNNING 2
#define UNCERTAIN 3
#define FINAL 4

#define NONE 0
#define WRITE 1      /* flight: the effect whose intent has no outcome yet */
#define LOOK 2
#define DONE 1       /* result */
#define DECLINED 2
#define CLOSED 3
#define OPEN 1       /* doubt: an attempt with an unknown outcome */
#define RULED 2      /*   found to have landed, while it may still be running */
#define EARLY 1      /* request: raised before or after that attempt had ended */
#define AFTER_END 2
#define DOUBTFUL 1   /* consulted: whether this owner has asked the reconciler, and on what terms */
#define TRUSTED 2

/* A fence is only ever compared with the current one, so here it is named by its holder. In the
 * same way a request's id is reduced to whether it is `renewed`, and a revision to `outdated`. */
#define NOBODY 7

typedef Run {
    byte status, fence = NOBODY, flight, result, doubt, starter, request, consulted;
    bool halted, ended, renewed
}
#define VIEW(r) (((((((r.fence * 8 + r.status) * 8 + r.halted) * 8 + r.flight) * 8 + r.result) \
    * 8 + r.doubt) * 8 + r.ended) * 8 + r.request) * 2 + (r.flight == LOOK && r.consulted == TRUSTED)

Run journal;
hidden Run nothing;
hidden byte other;

/* The owners. */
#define IDLE 0
#define OWNING 1
#define SENDING 2
#define ANSWERED 3

byte phase[OWNERS];
Run draft[OWNERS];
bool in_post[OWNERS];    /* the draft may still reach the store */
bool claims[OWNERS];     /* it raises the fence */
bool outdated[OWNERS];   /* the journal's revision is no longer the one that it expects */
bool receipt[OWNERS];    /* it is in the journal */
byte intends[OWNERS];    /* the new intent in it */
byte cleared[OWNERS];    /* the effect that may now be invoked */

/* The outside world. */
#define UNSTARTED 1
#define WORKING 2
#define LANDED 3
#define RETURNED 4
#define RAISED 5
#define ASSERTED_NOTHING 6
#define KILLED 7
#define FOUND 3
#define NOT_FOUND 4
#define FINDING (landed > 0 -> FOUND : NOT_FOUND)

byte thread[OWNERS], look[OWNERS], landed, in_transit;
byte seen;  /* what the person found for the open request */

/* The history: what has ever been committed, whatever the journal says now. */
byte last_claimant = NOBODY;
bool was_cancelled, was_done, was_ended;

bool at_most_once = true, intent_first = true, one_owner = true, sequence = true;
bool no_invention = true, final = true;

#ifdef EARLY_NOT_DONE
#define HAS_ENDED(r) true
#define RAISED_AFTER_END true
#else
#define HAS_ENDED(r) r.ended
#define RAISED_AFTER_END (journal.request == AFTER_END)
#endif
#ifdef GUESSES_DONE
#define TAKEN_FOR_DONE(p) (thread[p] == RETURNED || thread[p] == RAISED)
#else
#define TAKEN_FOR_DONE(p) (thread[p] == RETURNED)
#endif
#ifdef IGNORES_CANCEL
#define IS_HALTED(r) false
#else
#define IS_HALTED(r) r.halted
#endif

/* Events ------------------------------------------------------------------------------------ */

inline copy(to, from) {
    to.status = from.status; to.fence = from.fence;
    to.flight = from.flight; to.result = from.result; to.doubt = from.doubt;
    to.starter = from.starter; to.request = from.request; to.renewed = from.renewed;
    to.consulted = from.consulted; to.halted = from.halted; to.ended = from.ended
}

inline ask_person(r) {
    if
    :: r.request != (r.ended -> AFTER_END : EARLY) ->
        r.request = (r.ended -> AFTER_END : EARLY); r.renewed = true
    :: else
    fi
}

inline forget_doubt(r) { r.doubt = NONE; r.ended = false; r.request = NONE }

inline rule_landed(r) {
    r.result = (r.result == NONE -> DONE : r.result);
    if
    :: r.doubt == OPEN && !r.ended -> r.doubt = RULED; r.request = NONE
    :: else -> forget_doubt(r)
    fi
}

inline lose_flight(r) {
    if
    :: r.flight == WRITE -> r.doubt = OPEN; r.consulted = NONE
    :: else
    fi;
    r.flight = NONE
}

inline note_end(r) {
    if
    :: r.doubt == RULED -> forget_doubt(r)
    :: r.doubt == OPEN && r.request != NONE -> r.ended = true; ask_person(r)
    :: r.doubt == OPEN && r.request == NONE -> r.ended = true
    fi
}

#define MAY_BE_RUNNING(r) (r.doubt != NONE && !r.ended)
#define AWAITS(r, p) ((r.flight == WRITE || MAY_BE_RUNNING(r)) && r.starter == p)
#define HAS_RESULT(p) (thread[p] >= RETURNED && thread[p] != KILLED)

/* An outcome, or a late one. */
inline record_write(r, p) {
    if
    :: r.flight == WRITE -> lose_flight(r)
    :: else
    fi;
    if
    :: thread[p] == RAISED -> note_end(r)
    :: TAKEN_FOR_DONE(p) -> forget_doubt(r); r.result = (r.result == NONE -> DONE : r.result)
    :: thread[p] == UNSTARTED -> forget_doubt(r)
    :: thread[p] == ASSERTED_NOTHING ->
        forget_doubt(r); r.result = (r.result == NONE -> DECLINED : r.result)
    fi
}

inline record_look(r, p) {
    r.flight = NONE;
    if
    :: look[p] == FOUND && r.result == NONE -> rule_landed(r)
    :: look[p] == NOT_FOUND && r.consulted == TRUSTED && r.doubt == OPEN -> forget_doubt(r)
    :: true  /* It could not tell, or did not start, or timed out. */
    fi
}

inline close(r) {
    if
    :: r.doubt == OPEN -> ask_person(r)
    :: else
    fi;
    r.result = (r.result == DONE -> DONE : CLOSED);
    r.status = FINAL
}

/* What an owner does next. The reconciler is optional. */
inline proceed(r, p) {
    if
    :: r.flight != NONE
    :: r.flight == NONE && (IS_HALTED(r) || r.result != NONE) -> close(r)
    :: r.flight == NONE && !IS_HALTED(r) && r.result == NONE ->
        if
        :: r.doubt == NONE -> r.flight = WRITE; r.starter = p; intends[p] = WRITE
        :: r.doubt == NONE -> close(r)  /* Or give it up, as after too many failures. */
        :: r.doubt == OPEN && r.consulted == NONE ->
            r.flight = LOOK; r.consulted = DOUBTFUL; intends[p] = LOOK
        :: r.doubt == OPEN && r.consulted != TRUSTED && HAS_ENDED(r) && in_transit == 0 ->
            r.flight = LOOK; r.consulted = TRUSTED; intends[p] = LOOK
        :: r.doubt == OPEN && r.consulted != NONE && MAY_FAIL ->  /* Again, after a while. */
            FAIL; r.flight = LOOK; intends[p] = LOOK
        :: r.doubt == OPEN -> ask_person(r); r.status = UNCERTAIN
        fi
    fi
}

/* The store ---------------------------------------------------------------------------------- */

inline next_revision() {
    d_step {
        HOLDS(no_invention, journal.result != DONE || landed > 0);
        HOLDS(sequence, (journal.halted || !was_cancelled) && (journal.result == DONE || !was_done));
        HOLDS(final, journal.status == FINAL || !was_ended);
        was_cancelled = was_cancelled || journal.halted;
        was_done = was_done || journal.result == DONE;
        was_ended = was_ended || journal.status == FINAL;
        seen = (journal.renewed || journal.request == NONE -> NONE : seen);
        journal.renewed = false;
        for (other : 0 .. OWNERS - 1) {
            outdated[other] = in_post[other];
            /* Forget what can no longer matter, so that states that differ only in it are one. */
            thread[other] = (thread[other] >= RETURNED && !AWAITS(journal, other) -> NONE : thread[other]);
            look[other] = (look[other] >= FOUND && journal.flight != LOOK -> NONE : look[other])
        }
        journal.starter = (journal.flight == WRITE || MAY_BE_RUNNING(journal) -> journal.starter : 0);
        journal.consulted = (journal.status == RUNNING -> journal.consulted : NONE)
    }
}

inline compose(p) {
    if
    :: phase[p] != SENDING -> copy(draft[p], journal); phase[p] = SENDING; in_post[p] = true
    :: else  /* Decisions share a commit. */
    fi
}

inline discard(p) {
    copy(draft[p], nothing);
    in_post[p] = false; claims[p] = false; outdated[p] = false; receipt[p] = false; intends[p] = NONE
}

/* After a guest's events: a run with no owner is closed, made ready, or left waiting. */
inline guest_commit() {
    if
    :: journal.status == RUNNING || journal.status == FINAL
    :: else ->
        if
        :: journal.halted -> journal.fence = NOBODY; last_claimant = NOBODY; close(journal)
        :: else -> journal.status = (journal.request == NONE -> READY : UNCERTAIN)
        fi
    fi;
    next_revision()
}

#ifdef NO_RECEIPT
#define IS_REPLAY(p) false
#else
#define IS_REPLAY(p) receipt[p]
#endif
#ifdef NO_FENCE
#define IS_DEPOSED(p) false
#else
#define IS_DEPOSED(p) (!claims[p] && journal.fence != p)
#endif
#ifdef NO_REVISION
#define IS_OUTDATED(p) false
#else
#define IS_OUTDATED(p) outdated[p]
#endif
#ifdef IO_BEFORE_ACK
#define MAY_START(p) (cleared[p] == WRITE || (intends[p] == WRITE && thread[p] < WORKING))
#else
#define MAY_START(p) (cleared[p] == WRITE)
#endif

#define AT_STORE(p) (in_post[p] && phase[p] != ANSWERED)
#define BASE(p, field) (phase[p] == SENDING -> draft[p].field : journal.field)
#define MAY_DECIDE(p) (BASE(p, status) == RUNNING && \
    (phase[p] == OWNING || (phase[p] == SENDING && !receipt[p])))
#define IN_FLIGHT(p, what) (MAY_DECIDE(p) && BASE(p, flight) == what && intends[p] == NONE)

#define HEARS_NEWS(p) (phase[p] == OWNING && journal.fence != p)
#define FREE_TO_CLAIM (journal.status <= READY || (journal.status == RUNNING && phase[journal.fence] == IDLE))

active [OWNERS] proctype Owner() {
    byte p = _pid;
end:
    do
    /* Decisions. Taking over from a live owner, and polling a stopped run, count as faults. */
    :: atomic { STEP(Claim, p) && phase[p] == IDLE && journal.status != FINAL &&
                (FREE_TO_CLAIM || MAY_FAIL) ->
        if
        :: !FREE_TO_CLAIM -> FAIL
        :: else
        fi;
        discard(p); compose(p); claims[p] = true; cleared[p] = NONE;
        draft[p].status = RUNNING; draft[p].fence = p;
        lose_flight(draft[p]); draft[p].consulted = NONE;
        if
        :: MAY_BE_RUNNING(draft[p]) && thread[draft[p].starter] == KILLED -> note_end(draft[p])
        :: true  /* No proof of death, or not yet. */
        fi;
        proceed(draft[p], p); SHOWS(VIEW(draft[p])) }
    :: atomic { STEP(Finish, p) && MAY_DECIDE(p) && BASE(p, starter) == p && intends[p] != WRITE &&
                (BASE(p, flight) == WRITE || (BASE(p, doubt) != NONE && !BASE(p, ended))) &&
                (HAS_RESULT(p) || (thread[p] == UNSTARTED && (BASE(p, halted) || MAY_FAIL))) ->
        if
        :: thread[p] == UNSTARTED && !BASE(p, halted) -> FAIL  /* Its last look was too old. */
        :: else
        fi;
        cleared[p] = (cleared[p] == WRITE -> NONE : cleared[p]);
        compose(p); record_write(draft[p], p); proceed(draft[p], p); SHOWS(VIEW(draft[p])) }
    :: atomic { STEP(TimeOut, p) && IN_FLIGHT(p, WRITE) && BASE(p, starter) == p &&
                thread[p] >= WORKING && MAY_FAIL ->
        FAIL; compose(p); lose_flight(draft[p]); proceed(draft[p], p); SHOWS(VIEW(draft[p])) }
    :: atomic { STEP(FinishLook, p) && IN_FLIGHT(p, LOOK) && BASE(p, fence) == p ->
        cleared[p] = NONE;
        compose(p); record_look(draft[p], p); proceed(draft[p], p); SHOWS(VIEW(draft[p])) }
    /* News of a guest's result, while the reconciler still works. The view does not change. */
    :: atomic { STEP(Wake, p) && IN_FLIGHT(p, LOOK) && BASE(p, result) == DONE && MAY_FAIL ->
        FAIL; compose(p); SHOWS(VIEW(draft[p])) }

    /* The compare-and-swap: the receipt first, then the fence and the revision. */
    :: atomic { STEP(Replay, p) && AT_STORE(p) && IS_REPLAY(p) && (phase[p] == SENDING || TRACING) ->
        phase[p] = (phase[p] == SENDING -> ANSWERED : IDLE); SHOWS(0) }
    :: atomic { STEP(Refuse, p) && AT_STORE(p) && !IS_REPLAY(p) && (IS_DEPOSED(p) || IS_OUTDATED(p)) ->
        phase[p] = (phase[p] == IDLE || claims[p] || IS_DEPOSED(p) -> IDLE : OWNING);
        discard(p); SHOWS(0) }
    :: atomic { STEP(Commit, p) && AT_STORE(p) && !IS_REPLAY(p) && !IS_DEPOSED(p) && !IS_OUTDATED(p) ->
        last_claimant = (claims[p] -> p : last_claimant);
        HOLDS(one_owner, last_claimant == p);
        HOLDS(final, !was_cancelled || intends[p] == NONE);
        copy(journal, draft[p]); receipt[p] = true; next_revision();
        thread[p] = (intends[p] == WRITE -> UNSTARTED : thread[p]);
        look[p] = (intends[p] == LOOK -> UNSTARTED : look[p]);
        phase[p] = (phase[p] == SENDING -> ANSWERED : IDLE); SHOWS(VIEW(journal)) }
    :: atomic { STEP(Acknowledge, p) && phase[p] == ANSWERED ->
        cleared[p] = (intends[p] == NONE -> cleared[p] : intends[p]);
        phase[p] = (draft[p].status == RUNNING -> OWNING : IDLE); discard(p); SHOWS(0) }

    /* Faults. After a lost request or acknowledgement the same draft is sent again. */
    :: atomic { STEP(LoseRequest, p) && AT_STORE(p) && MAY_FAIL ->
        FAIL;
        if
        :: phase[p] == IDLE -> discard(p)
        :: else
        fi; SHOWS(0) }
    :: atomic { STEP(LoseAck, p) && phase[p] == ANSWERED && MAY_FAIL ->
        FAIL; phase[p] = SENDING; SHOWS(0) }
    :: atomic { STEP(Leave, p) && (phase[p] != IDLE || TRACING) && (HEARS_NEWS(p) || MAY_FAIL) ->
        if
        :: !HEARS_NEWS(p) -> FAIL
        :: else
        fi;
        phase[p] = IDLE; cleared[p] = NONE; SHOWS(0) }
    :: atomic { STEP(Crash, p) && (phase[p] != IDLE || AWAITS(journal, p) || TRACING) && MAY_FAIL ->
        FAIL; phase[p] = IDLE; cleared[p] = NONE; discard(p);
        thread[p] = (thread[p] == NONE -> NONE : KILLED); look[p] = NONE; SHOWS(0) }

    /* What an owner that has left, or was deposed, still commits as a guest. */
    :: atomic { STEP(Report, p) && AWAITS(journal, p) &&
                ((HAS_RESULT(p) && (phase[p] == IDLE || journal.flight != WRITE)) ||
                 (thread[p] == UNSTARTED && phase[p] == IDLE && cleared[p] != WRITE)) ->
        record_write(journal, p); guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(ReportTimeOut, p) && journal.flight == WRITE && journal.starter == p &&
                phase[p] == IDLE && thread[p] >= WORKING && thread[p] != KILLED ->
        lose_flight(journal); guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(ReportLook, p) && journal.flight == LOOK && journal.fence == p &&
                phase[p] == IDLE ->
        record_look(journal, p); guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(Release, p) && journal.status == RUNNING && journal.fence == p &&
                phase[p] == IDLE ->
        lose_flight(journal);
        if
        :: journal.halted -> close(journal)
        :: else -> journal.status = READY
        fi;
        next_revision(); SHOWS(VIEW(journal)) }

    /* The threads. No fence stops them. */
    :: atomic { STEP(Start, p) && MAY_START(p) ->
        HOLDS(intent_first, thread[p] == UNSTARTED);
        cleared[p] = NONE; thread[p] = WORKING; SHOWS(0) }
    :: atomic { STEP(Land, p) && thread[p] == WORKING ->
        thread[p] = LANDED; landed++; HOLDS(at_most_once, landed == 1); SHOWS(0) }
    :: atomic { STEP(Return, p) && thread[p] == LANDED -> thread[p] = RETURNED; SHOWS(0) }
    :: atomic { STEP(Decline, p) && thread[p] == WORKING -> thread[p] = ASSERTED_NOTHING; SHOWS(0) }
    :: atomic { STEP(Raise, p) && (thread[p] == WORKING || thread[p] == LANDED) && MAY_FAIL ->
        FAIL; thread[p] = RAISED; SHOWS(0) }
    :: atomic { STEP(Send, p) && thread[p] == WORKING && MAY_FAIL ->
        FAIL; thread[p] = RAISED; in_transit++; SHOWS(0) }
    :: atomic { STEP(StartLook, p) && cleared[p] == LOOK ->
        HOLDS(intent_first, look[p] == UNSTARTED);
        cleared[p] = NONE; look[p] = WORKING; SHOWS(0) }
    :: atomic { STEP(Find, p) && look[p] == WORKING ->
        look[p] = FINDING; SHOWS(landed) }
    od
}

active proctype Network() {
end:
    do
    :: atomic { STEP(Arrive, 0) && in_transit > 0 ->
        in_transit--; landed++; HOLDS(at_most_once, landed == 1); SHOWS(0) }
    :: atomic { STEP(Vanish, 0) && in_transit > 0 -> in_transit--; SHOWS(0) }
    od
}

/* The person is truthful, and waits out a write in transit, but may act long after looking. */
active proctype Operator() {
end:
    do
    :: atomic { STEP(Look, 0) && journal.request != NONE && in_transit == 0 &&
                (seen != FINDING || TRACING) ->
        seen = FINDING; SHOWS(landed) }
    :: atomic { STEP(Resolve, 0) && (seen == FOUND || (seen == NOT_FOUND && RAISED_AFTER_END)) ->
        if
        :: seen == FOUND -> rule_landed(journal)
        :: else -> forget_doubt(journal)
        fi;
        guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(OwnersDied, 0) && MAY_BE_RUNNING(journal) && thread[journal.starter] == KILLED ->
        note_end(journal); guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(Cancel, 0) && journal.status != ABSENT && !journal.halted &&
                (journal.status != FINAL || journal.result == CLOSED) && MAY_FAIL ->
        FAIL; journal.halted = true; guest_commit(); SHOWS(VIEW(journal)) }
    :: atomic { STEP(Retry, 0) && journal.status == FINAL && journal.result == CLOSED &&
                !journal.halted && MAY_FAIL ->
        FAIL; journal.result = NONE; journal.status = READY; was_ended = false;
        next_revision(); SHOWS(VIEW(journal)) }
    od
}

SETTLES(journal.status == FINAL && journal.doubt != OPEN)
