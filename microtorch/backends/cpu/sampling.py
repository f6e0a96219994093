"""Random numbers on the CPU's kernels. They are apart from `making` because they import numpy.random, which is slow."""

from microtorch._kernels.making import draws

draw_choices, draw_integers, draw_reals = draws.draw_choices, draws.draw_integers, draws.draw_reals
draw_trials, dropout_mask, permutation, redraw = draws.draw_trials, draws.dropout_mask, draws.permutation, draws.redraw
