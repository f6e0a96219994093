"""Work along whole axes: sums, extremes, order, softmax and normalisation."""
