# A tuned comparison on MotionSense: keep the activity, and hide gender. docs/comparing.md has the steps.
tasks: [motion_gender]
methods: [standard, adversarial, infocensor, tilted, mine]
splits: [train]
set:
  run.datasets: {motion: motionsense.npz}
  preprocess.motion:
    kind: table
    target: activity
    sensitive: {gender: gender}
    group: person
    drop: [recording]
    # With so few people, the attacker gets nearly all whom it may know.
    split: {folds: 6, validation: 0.2, auxiliary: 0.9, stop: 0.2}
  train.motion:
    network: {kind: conv1d, dim: 16}
    schedule: {epochs: 8, lr: 0.003, lr_cuts: [0.75]}
    auxiliary: {epochs: 8, lr: 0.003, lr_cuts: [0.75], weight_decay: 0.0}
  # The loss on four people would stop it at once.
  attack.auxiliary_patience: null
  methods.infocensor.dim: 16
  methods.mine: {class: "own_method.py:OwnMethod"}
search: {trials: 6, select: least_leak, within: 2}
