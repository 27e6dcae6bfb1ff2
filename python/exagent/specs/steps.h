/* Every model is a set of atomic steps of the form
 *
 *     STEP(Action, who) && guard -> effects; SHOWS(view)
 *
 * When the model is checked, STEP holds and SHOWS does nothing. With -DTRACE the same text
 * judges recorded behaviour of the real code: a step is enabled only if it is the next one of the
 * trace, and the trace goes on only if the step leaves the view that the code showed.
 */

/* An invariant is a variable, so that the verifier names it when it is violated. */
#define HOLDS(invariant, condition) invariant = (condition); assert(invariant)

#ifndef TRACE

#define TRACING false
#define STEP(action, who) true
#define SHOWS(view) printf("")  /* A mark, by which the verifier reports a step never taken. */

/* Faults are limited, and may stop at any time. Liveness is that no run goes on for ever, and
 * that every run that can go no further has settled. */
byte faults = FAULTS;
bool live = true;
#define MAY_FAIL (faults > 0)
#define FAIL faults--
#define SETTLES(settled) \
    active proctype Judge() { \
        do \
        :: atomic { faults > 0 -> faults = 0 } \
        :: atomic { timeout -> HOLDS(live, settled); break } \
        od \
    }

#else

#define TRACING true
#define MAY_FAIL true
#define FAIL skip
#define STEP(action, who) (next_action == action && next_who == who)
#define SHOWS(view) \
    if \
    :: next_view == (view) -> c_code { advance(); } \
    :: else -> next_action = 0 \
    fi

/* The file has a line of three numbers for each step, and one of zeros after each trace. */
c_decl {
    \#define MAX_STEPS 2000000
    int trace_steps[MAX_STEPS][3], following[MAX_STEPS], step_count;
    char visited[MAX_STEPS];
}
int position, next_view;
byte next_action, next_who;
c_code {
    void go_to(int at) {
        if (!visited[at]) printf("reached %d\n", at);
        visited[at] = 1;
        now.position = at;
        now.next_action = trace_steps[at][0];
        now.next_who = trace_steps[at][1];
        now.next_view = trace_steps[at][2];
    }
    void advance(void) { go_to(now.position + 1); }
    void read_traces(void) {
        int *s = trace_steps[0];
        FILE *file = fopen("traces", "r");
        while (step_count < MAX_STEPS && fscanf(file, "%d %d %d", s, s + 1, s + 2) == 3)
            s = trace_steps[++step_count];
        for (int at = step_count - 1; at >= 0; at--)
            following[at] = trace_steps[at][0] ? following[at + 1] : at + 1;
    }
}

/* Chooses one trace. All are tried, since the verifier tries every choice. */
#define SETTLES(settled) \
    active proctype Judge() { \
        c_code { read_traces(); }; \
        do \
        :: c_expr { following[now.position] < step_count } -> \
            c_code { now.position = following[now.position]; } \
        :: c_code { go_to(now.position); }; break \
        od \
    }

#endif
