"""Draws one token from each row of logits, without sorting them.

A draw picks a block of the vocabulary by its probability and then a token in it, each as the largest of
log probability plus Gumbel noise. If top-p or min-p excludes that token, they exclude all that are no likelier,
so the next round draws among the rest. The noise depends on the row's key alone, never on the batch.
"""

BLOCK = 4096
# What a row gives in place of a token.
NOT_FINITE = -1
NOTHING_ALLOWED = -2
# The columns of `settings`. `FLOOR` is the lowest logit that top-k keeps.
TEMPERATURE, TOP_P, MIN_P, FLOOR = range(4)
