// matmul.h for bfloat16.
#pragma once

typedef u16 element;
#define load_elements load_bf16
#define store_elements store_bf16
#include "matmul.h"
