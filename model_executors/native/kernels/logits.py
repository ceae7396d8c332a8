"""What the kernels that edit and summarize logits agree on."""

# A token's count goes up by this for each time it occurs. The lowest bit marks one that occurs only among the tokens
# that presence and frequency ignore.
OCCURRENCE = 2
# Logits in one block of a summary.
SUMMARY_BLOCK = 128
