"""LoRA adapters and prompt tables: the formats that users bring, and the one that is stored.

`files`, `fit`, `modules`, `stored` and `tables` import no torch.
"""
