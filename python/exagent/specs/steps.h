/* Every model is a set of atomic steps of the form
 *
 *     STEP(Action, who) && guard -> effects; SHOWS(view)
 *
 * When the model is checked, STEP holds and SHOWS does nothing. With -DTRACE the same text
 * judges recorded behaviour of the real code: a step is enabled only if it is the next one of the
 * trace, and the trace goes on only if the step leaves the view that the code showed.
 *
 * A step that needs a number begins with STEP_WITH(Action, least, most), and ARGUMENT then reads the
 * number from the trace. When the model is checked, ARGUMENT tries each of a few small ones.
 */

#ifndef TRACE

/* A property is a variable, so that the verifier names it when it is violated. A broken variant is
 * checked for ONLY one. */
#ifdef ONLY
#define HOLDS(property, condition) property = (condition); assert(ONLY)
#else
#define HOLDS(property, condition) property = (condition); assert(property)
#endif

#define TRACING false
#define SCALED(small, real) small
#define STEP_WITH(action, least, most) ((least) <= (most))
#define ARGUMENT(to, first, last) to = first; do :: to < last -> to++ :: break od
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
#define SCALED(small, real) real
#define HOLDS(property, condition) property = (condition); is_sound = is_sound && property
#define STEP(action, who) STEP_WITH(action, who, who)
#define STEP_WITH(action, least, most) \
    (next_action == action && (least) <= next_argument && next_argument <= (most))
#define ARGUMENT(to, first, last) to = next_argument
#define SHOWS(view) \
    shown = (view); \
    if \
    :: is_sound && (next_view == shown || next_view == -1) -> c_code { advance(); } \
    :: else -> c_code { refuse(); } \
    fi

/* The file has a line of three numbers for each step, and one of zeros after each trace. */
c_decl {
    \#define MAX_STEPS 1000001
    int trace_steps[MAX_STEPS][3], following[MAX_STEPS], step_count;
    char visited[MAX_STEPS];
}
int position, next_argument, next_view, shown;
byte next_action;
bool is_sound = true;
c_code {
    void go_to(int at) {
        if (!visited[at]) printf("reached %d\n", at);
        visited[at] = 1;
        now.position = at;
        now.next_action = trace_steps[at][0];
        now.next_argument = trace_steps[at][1];
        now.next_view = trace_steps[at][2];
    }
    void advance(void) { go_to(now.position + 1); }
    void refuse(void) {
        if (now.is_sound) printf("at %d shows %d\n", now.position, now.shown);
        now.next_action = 0;
    }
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
