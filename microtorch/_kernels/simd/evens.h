/* EVENS(a, b) is every second lane of two vectors: how windows with a stride of 2 are read. */
#pragma once
#define FIRST_EVEN(i) (4 * (i))
#define SECOND_EVEN(i) (4 * (i) + 2)
#define EVENS(a, b) SHUFFLE(a, b, EACH_PAIR(FIRST_EVEN, SECOND_EVEN))
