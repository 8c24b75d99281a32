// The strided iterator. It shows a loop only runs of adjacent elements, so one loop serves every layout. An operand
// that is not adjacent in memory goes through a buffer that stays in the first-level cache.
#pragma once

#define BLOCK 512     // elements in a buffer
#define AHEAD 256     // elements by which a gather prefetches
#define SHORT_ROW 32  // rows shorter than this are packed, several to a block
#define MAX_OPERANDS (FG_MAX_ARGUMENTS + 1)

static const int WIDTHS[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};

// Operand 0 is the result. Dimension 0 is the innermost, and strides count bytes.
typedef struct {
    const fg_call *call;
    fg_loop loop;
    int operands, rank;
    char *data[MAX_OPERANDS];
    int widths[MAX_OPERANDS];
    i64 sizes[FG_MAX_RANK], strides[FG_MAX_RANK][MAX_OPERANDS];
} iterator;

// Lists the dimensions from the outermost in memory. Those of size 1 or stride 0 keep their place.
static void order_dimensions(const fg_tensor *tensor, int *order) {
    for (int dim = 0; dim < tensor->rank; dim++) {
        order[dim] = dim;
        if (tensor->sizes[dim] == 1 || !tensor->strides[dim]) continue;
        for (int place = dim, before = dim - 1; before >= 0; before--) {
            int other = order[before];
            if (tensor->sizes[other] == 1 || !tensor->strides[other]) continue;
            if (tensor->strides[other] >= tensor->strides[dim]) break;
            order[place] = other;
            order[place = before] = dim;
        }
    }
}

// Follows the result's layout, and merges each dimension that continues the one inside it in every operand.
static void arrange(iterator *it, const fg_tensor *const *tensors) {
    const fg_tensor *result = tensors[0];
    int order[FG_MAX_RANK], rank = 0;
    order_dimensions(result, order);
    for (int k = 0; k < it->operands; k++) {
        it->data[k] = tensors[k]->data;
        it->strides[0][k] = it->widths[k] = WIDTHS[tensors[k]->dtype];
    }
    it->sizes[0] = 1;
    for (int place = result->rank - 1; place >= 0; place--) {
        int dim = order[place], continues = rank > 0;
        if (result->sizes[dim] == 1) continue;
        for (int k = 0; k < it->operands; k++) {
            int operand_dim = dim - result->rank + tensors[k]->rank;
            int is_broadcast = operand_dim < 0 || tensors[k]->sizes[operand_dim] == 1;
            i64 stride = is_broadcast ? 0 : tensors[k]->strides[operand_dim] * it->widths[k];
            it->strides[rank][k] = stride;
            continues = continues && stride == it->strides[rank - 1][k] * it->sizes[rank - 1];
        }
        if (continues) it->sizes[rank - 1] *= result->sizes[dim];
        else it->sizes[rank++] = result->sizes[dim];
    }
    it->rank = rank ? rank : 1;
    if (rank > 1) return;
    it->sizes[1] = 1;
    for (int k = 0; k < it->operands; k++) it->strides[1][k] = 0;
}

typedef struct { char *data; i64 stride, row_stride; } span;

#define GATHER(T) \
    for (T *to = (T *)buffer; rows; rows--, from.data += from.row_stride) { \
        const char *at = from.data; \
        i64 left = count; \
        for (; left >= 4; left -= 4, to += 4, at += 4 * stride, result += 4 * sizeof(T)) { \
            __builtin_prefetch(at + ahead); \
            __builtin_prefetch(result); \
            to[0] = *(T *)at, to[1] = *(T *)(at + stride); \
            to[2] = *(T *)(at + 2 * stride), to[3] = *(T *)(at + 3 * stride); \
        } \
        for (; left; left--, at += stride) *to++ = *(T *)at; \
    }
#define SCATTER(T) \
    for (const T *from = (const T *)buffer; rows; rows--, to.data += to.row_stride) { \
        char *at = to.data; \
        for (i64 left = count; left; left--, at += to.stride) *(T *)at = *from++; \
    }
#define BY_WIDTH(F) \
    if (width == 4) F(unsigned) else if (width == 8) F(u64) else if (width == 2) F(unsigned short) else F(char)

// A single loop would fetch all of its operands at once. Prefetching this one and the result makes up for that.
FG_OUTLINE void gather(char *buffer, span from, i64 rows, i64 count, int width, const char *result) {
    i64 stride = from.stride, ahead = stride <= 64 ? AHEAD * stride : 0;
    BY_WIDTH(GATHER)
}

FG_OUTLINE void scatter(span to, const char *buffer, i64 rows, i64 count, int width) { BY_WIDTH(SCATTER) }

// Rounds up to 64 bytes, for which a buffer has room.
static void fill(char *buffer, const char *element, i64 count, int width) {
    typedef u64 pair __attribute__((vector_size(16)));
    u64 word = 0;
    for (int byte = 0; byte < 8; byte++) word |= (u64)(unsigned char)element[byte & (width - 1)] << 8 * byte;
    for (pair *to = (pair *)buffer; (char *)to < buffer + count * width; to += 4) {
        to[0] = to[1] = to[2] = to[3] = (pair){word, word};
    }
}

// Runs the loop over the elements from `begin` to `end`, until `*stop` is set.
static void walk(const iterator *it, i64 begin, i64 end, const int *stop) {
    int operands = it->operands, adjacent = 1;
    char buffers[operands][BLOCK * 8] __attribute__((aligned(64)));
    struct { char *data; i64 rows, count; } held[MAX_OPERANDS];  // what each buffer has a copy of
    i64 index[FG_MAX_RANK], length = it->sizes[0], rest = begin;
    for (int dim = 0; dim < it->rank; dim++) {
        index[dim] = rest ? rest % it->sizes[dim] : 0;
        if (rest) rest /= it->sizes[dim];
    }
    for (int k = 0; k < operands; k++) {
        adjacent &= it->strides[0][k] == it->widths[k];
        held[k].data = 0;
    }
    while (begin < end && !__atomic_load_n(stop, __ATOMIC_RELAXED)) {
        i64 count = MIN(length - index[0], end - begin), rows = 1;
        if (it->rank > 1 && count == length && length < SHORT_ROW) {
            rows = MIN(MIN(BLOCK, end - begin) / length, it->sizes[1] - index[1]);
        } else if (!adjacent) {
            count = MIN(count, BLOCK);
        }
        char *runs[MAX_OPERANDS];
        span result = {0};
        for (int k = 0; k < operands; k++) {
            int width = it->widths[k];
            span part = {it->data[k], it->strides[0][k], it->strides[1][k]};
            for (int dim = 0; dim < it->rank; dim++) part.data += index[dim] * it->strides[dim][k];
            runs[k] = part.stride == width && (rows == 1 || part.row_stride == count * width) ? part.data : buffers[k];
            if (runs[k] == part.data) continue;
            if (k == 0) {
                result = part;
            } else if (held[k].data != part.data || held[k].rows < rows || held[k].count < count) {
                if (rows == 1 && !part.stride) fill(buffers[k], part.data, count, width);
                else gather(buffers[k], part, rows, count, width, runs[0]);
                held[k].data = part.data, held[k].rows = rows, held[k].count = count;
            }
        }
        it->loop(it->call, rows * count, runs[0], (const void *const *)runs + 1);
        if (result.data) scatter(result, buffers[0], rows, count, it->widths[0]);
        begin += rows * count;
        index[0] += count;
        for (int dim = 0; dim + 1 < it->rank && index[dim] == it->sizes[dim]; dim++) {
            index[dim] = 0;
            index[dim + 1] += dim ? 1 : rows;
        }
    }
}
