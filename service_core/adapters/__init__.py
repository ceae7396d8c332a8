"""LoRA adapters and prompt tables: the formats that users bring, and the one that is stored.

`modules`, `stored` and `tables` import no torch.
"""
