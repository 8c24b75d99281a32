// Threads and scratch memory.
#pragma once

void *malloc(__SIZE_TYPE__ size);
void *calloc(__SIZE_TYPE__ count, __SIZE_TYPE__ size);
void free(void *memory);

// Entry points of the OpenMP runtime that torch loaded, or nulls. threads.py fills them in.
typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*team_size)(void);
} fg_runtime;

typedef void (*fg_task)(void *data, int thread, int threads);

typedef struct {
    const fg_runtime *runtime;
    int most_threads;
    fg_task task;
    void *data;
} fg_job;

FG_OUTLINE void fg_run_share(void *shared) {
    const fg_job *job = shared;
    int thread = job->runtime->thread_number(), threads = job->runtime->team_size();
    if (threads > job->most_threads) threads = job->most_threads;
    if (thread < threads) job->task(job->data, thread, threads);
}

// Those that add up the sums of so many threads. For a few, waking them would take longer than the adding.
static inline int fg_finishers(int threads) { return threads >= 8 ? threads : 1; }

// Runs `task` on at most `threads` threads, and tells it how many there really are.
FG_OUTLINE void fg_parallel(const fg_runtime *rt, int threads, fg_task task, void *data) {
    if (threads <= 1 || !rt->parallel) {
        task(data, 0, 1);
        return;
    }
    // Ask for the default team, as ATen does, and leave the surplus idle. For a smaller team libgomp ends the other
    // threads, and the next ATen call has to start them again.
    fg_job job = {rt, threads, task, data};
    rt->parallel(fg_run_share, &job, 0, 0);
}
