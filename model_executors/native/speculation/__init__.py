"""Drafts of a sequence's next tokens, which the model checks in one pass.

A draft is kept only if the sequence's own draw at that position gives the same token, so drafts change neither
greedy output nor what a seed samples.
"""
