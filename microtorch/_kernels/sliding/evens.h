/* EVENS(a, b) is every second lane of two vectors, and ODDS the rest: how windows with a stride of 2 are read. */
#pragma once
#define FIRST_EVEN(i) (4 * (i))
#define SECOND_EVEN(i) (4 * (i) + 2)
#define FIRST_ODD(i) (4 * (i) + 1)
#define SECOND_ODD(i) (4 * (i) + 3)
#define ODDS(a, b) SHUFFLE(a, b, EACH_PAIR(FIRST_ODD, SECOND_ODD))
#define EVENS(a, b) SHUFFLE(a, b, EACH_PAIR(FIRST_EVEN, SECOND_EVEN))
