// Calls kernels one after another, so that Python makes one call for all of them. backends/cpu/sequence.py writes the table.
#pragma once

#define OUT_OF_MEMORY -1  // what a kernel returns then
#define NOT_FINITE -2     // asks for backends/cpu/not_finite.py. A sequence returns it less the count of earlier calls

#define FG_MAX_ARGUMENTS 4096

typedef union {
    i64 number;
    f64 real;
    void *pointer;
} fg_word;

// Every library's `kernel`. It returns 0, or the code of an error.
typedef int (*fg_kernel)(const fg_runtime *runtime, int threads, const fg_word *arguments);

// The table has the runtime, then for each call a kernel and a count of arguments, and ends with 0. Each argument is a
// position in `slots` and a number to add. Slot 0 holds 0, and slot 1 the number of threads.
int fg_sequence(const fg_word *table, const i64 *slots) {
    const fg_runtime *runtime = table++->pointer;
    fg_word arguments[FG_MAX_ARGUMENTS];
    int done = 0;
    for (fg_kernel kernel; (kernel = table++->pointer); done++) {
        const i64 count = table++->number;
        for (i64 i = 0; i < count; i++, table += 2) arguments[i].number = slots[table[0].number] + table[1].number;
        const int error = kernel(runtime, slots[1], arguments);
        if (error) return error == NOT_FINITE ? NOT_FINITE - done : error;
    }
    return 0;
}
