"""The fused executor: both terms of a whole network of per-sample vectors in one kernel.

A ``Network`` collects the steps of a forward pass. A ``StepList`` adds those that a strategy needs
and packs them, a ``Schedule`` or a ``GpuSchedule`` cuts a batch into tiles, and ``launch`` runs it.
"""
