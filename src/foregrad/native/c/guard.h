// Runs a guard of Python state from a table of steps, with the GIL held. state/native_guard.py writes the table.
#pragma once

typedef __INTPTR_TYPE__ word;
typedef void *object;

void *calloc(__SIZE_TYPE__ count, __SIZE_TYPE__ size);
void free(void *memory);

// Functions of CPython's stable interface, so that no header of its is needed.
typedef struct {
    object (*item)(object, object);
    object (*attribute)(object, object);
    object (*call)(object, const object *, word, object);
    int (*contains)(object, object);
    int (*is_true)(object);
    void (*hold)(object);
    void (*release)(object);
    object (*no_memory)(void);
    object none;
    word registers, buckets;
} python;

// A step is its kind, a count of operands, and those. The first three fill the next register.
enum { ITEM, ATTRIBUTE, CALL, IS, IS_NOT, HAS_TYPE, HOLDS, FAILS, IN, NOT_IN, DISTINCT, SKIP_IF_IS, RETURN };

// An operand is the address of a constant, or an odd number for a register.
#define OPERAND(i) (step[2 + (i)] & 1 ? registers[step[2 + (i)] >> 1] : (object)step[2 + (i)])

static int are_distinct(const word *step, const object *registers, object *buckets, word mask) {
    for (word i = 0; i <= mask; i++) buckets[i] = 0;
    for (word i = 0; i < step[1]; i++) {
        const object one = OPERAND(i);
        word at = (unsigned long long)one * 0x9E3779B97F4A7C15u >> 40 & mask;
        for (; buckets[at]; at = (at + 1) & mask)
            if (buckets[at] == one) return 0;
        buckets[at] = one;
    }
    return 1;
}

// Gives the operand of RETURN, None at a check that fails, or null with Python's error set.
object fg_guard(const python *py, object first, object second) {
    object *const registers = calloc(py->registers + py->buckets, sizeof(object)), result = 0;
    if (!registers) return py->no_memory();
    object *const scratch = registers + py->registers, *next = registers + 2;
    registers[0] = first, registers[1] = second;
    int holds = 1;
    for (const word *step = (const word *)(py + 1); holds > 0 && !result; step += 2 + step[1]) {
        const object a = OPERAND(0);
        switch (step[0]) {
        case ITEM: holds = (*next++ = py->item(a, OPERAND(1))) ? 1 : -1; break;
        case ATTRIBUTE: holds = (*next++ = py->attribute(a, OPERAND(1))) ? 1 : -1; break;
        case CALL:
            for (word i = 1; i < step[1]; i++) scratch[i - 1] = OPERAND(i);
            holds = (*next++ = py->call(a, scratch, step[1] - 1, 0)) ? 1 : -1;
            break;
        case IS: holds = a == OPERAND(1); break;
        case IS_NOT: holds = a != OPERAND(1); break;
        case HAS_TYPE: holds = ((object *)a)[1] == OPERAND(1); break;  // it follows the reference count
        case HOLDS: holds = py->is_true(a); break;
        case FAILS: holds = (holds = py->is_true(a)) < 0 ? -1 : !holds; break;
        case IN: holds = py->contains(OPERAND(1), a); break;
        case NOT_IN: holds = (holds = py->contains(OPERAND(1), a)) < 0 ? -1 : !holds; break;
        case DISTINCT: holds = are_distinct(step, registers, scratch, py->buckets - 1); break;
        case SKIP_IF_IS:  // over a CALL and its HOLDS
            for (int left = 2 * (a == OPERAND(1)); left; next += left-- == 1) step += 2 + step[1];
            break;
        default: result = a;
        }
    }
    if (!holds) result = py->none;
    if (result) py->hold(result);
    while (next > registers + 2)
        if (*--next) py->release(*next);
    free(registers);
    return result;
}
