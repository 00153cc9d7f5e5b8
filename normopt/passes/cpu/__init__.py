"""The pass that hands a model to the CPU's compiler."""
