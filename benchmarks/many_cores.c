// Stands in for the OpenMP runtime: it runs a parallel region's threads one after another, and times them.
// The first takes every task that is handed out as threads come free.
#include <time.h>

#define MAX_LAPS (1 << 22)

int team, lap_count;
double laps[MAX_LAPS];  // of each region: thread 0 up to its first task, each task, the other threads, and then -1
static int current;
static double start;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void note(double seconds) { laps[lap_count++ % MAX_LAPS] = seconds; }

static void lap(void) {
    const double end = now();
    note(end - start), start = end;
}

int thread_number(void) { return current; }
int team_size(void) { return team; }

void on_next_task(void) {
    if (!current && start) lap();
}

void parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    start = now();
    for (current = 0; current < team; current++) body(data), lap();
    note(-1), current = 0, start = 0;
}
