# Takes a trained network to 90% unstructured sparsity while it fine-tunes.
epochs: 30
sparsity: 0.9
lr: 0.02

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(epochs)

  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: eval(lr)
    final_lr: 0
    start_epoch: 0
    end_epoch: eval(epochs)

pruning_modifiers:
  - !GlobalMagnitudePruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: 0.3
    final_sparsity: eval(sparsity)
    start_epoch: 0
    end_epoch: eval(0.4 * epochs)
    update_frequency: 0.1
