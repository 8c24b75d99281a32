// Stands in for the OpenMP runtime: it runs a parallel region's threads one after another, and times them.
// The first takes every task that is handed out as threads come free. Those are dealt out again by their times.
#include <time.h>

#define MAX_THREADS 1024
#define MAX_TASKS 65536

int team;
double measured, predicted, busy, regions;  // sums over the regions
static int current, task_count;
static double starts[MAX_TASKS + 1];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int thread_number(void) { return current; }
int team_size(void) { return team; }

void on_next_task(void) {
    if (!current && task_count < MAX_TASKS) starts[task_count++] = now();
}

void parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    double ends[MAX_THREADS], first = now(), last = 0;
    for (current = task_count = 0; current < team; current++) {
        const double start = now();
        body(data);
        if (!current) starts[task_count] = now();
        ends[current] = (current ? now() : starts[0]) - start;
    }
    for (int task = 0; task < task_count; task++) {
        int soonest = 0;
        for (int thread = 1; thread < team; thread++) soonest = ends[thread] < ends[soonest] ? thread : soonest;
        ends[soonest] += starts[task + 1] - starts[task];
    }
    for (int thread = 0; thread < team; thread++) busy += ends[thread], last = ends[thread] > last ? ends[thread] : last;
    current = 0, measured += now() - first, predicted += last, regions++;
}
