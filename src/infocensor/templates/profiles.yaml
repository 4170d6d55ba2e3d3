# How each profile differs from params.yaml as shipped, which is `cpu`.
quick:
  run.tasks: [health_age]
  run.methods: [standard, adversarial, infocensor, tilted]
  preprocess.health.sample: 6000
  preprocess.utkface.sample: 2000
  preprocess.twitter.sample: 3000
  train.health.schedule.epochs: 12
  train.health.auxiliary.epochs: 6
  train.utkface.schedule.epochs: 8
  train.utkface.auxiliary.epochs: 6
  train.twitter.schedule.epochs: 8
  train.twitter.auxiliary.epochs: 6
  methods.infocensor.defaults.per_task.utkface.schedule: {epochs: 8, lr: 0.002, shift: 2, flip: true}
  baselines.prediction.defaults.per_task.utkface.schedule.epochs: 8
  attack.schedule.epochs: 6
  attack.schedule.patience_steps: 0

paper:
  preprocess.health.split.validation: 0.0
  preprocess.health.split.stop: 0.0
  preprocess.utkface.split.validation: 0.0
  preprocess.utkface.split.stop: 0.0
  preprocess.utkface.keep_repeats: true
  preprocess.twitter.split.validation: 0.0
  preprocess.twitter.split.stop: 0.0
  train.health.schedule.epochs: 50
  train.health.auxiliary.epochs: 100
  train.utkface.network.centre_pixels: false
  train.utkface.schedule.epochs: 100
  train.utkface.schedule.lr_cuts: [0.5, 0.75]
  train.utkface.auxiliary.epochs: 100
  train.utkface.auxiliary.lr_cuts: [0.5, 0.75]
  train.twitter.network.recurrent: 512
  train.twitter.network.pooling: last
  train.twitter.network.embedding_scale: 1.0
  train.twitter.schedule.epochs: 50
  train.twitter.schedule.lr: 0.001
  train.twitter.schedule.weight_decay: 0.0005
  train.twitter.schedule.lr_cuts: [0.5, 0.75]
  train.twitter.auxiliary_network: null
  train.twitter.auxiliary.epochs: 100
  train.twitter.auxiliary.lr_cuts: [0.5, 0.75]
  methods.infocensor.estimator: released
  methods.infocensor.dim: null
  methods.infocensor.defaults.dim: null
  methods.infocensor.lambda: null
  methods.infocensor.defaults.lambda: 0.5
  methods.infocensor.warm_up: null
  methods.infocensor.defaults.warm_up: 0.0
  methods.infocensor.compression: null
  methods.infocensor.defaults.compression: 0.0
  methods.infocensor.defaults.per_task.health_age.lambda: 0.5
  methods.infocensor.defaults.per_task.health_age.kappa: 0.5
  methods.infocensor.defaults.per_task.health_age.dim: null
  methods.infocensor.defaults.per_task.health_gender.lambda: 0.5
  methods.infocensor.defaults.per_task.health_gender.dim: null
  methods.infocensor.defaults.per_task.utkface.from_standard: false
  methods.infocensor.defaults.per_task.utkface.warm_up: 0.0
  methods.infocensor.defaults.per_task.utkface.schedule: {}
  methods.infocensor.defaults.per_task.utkface_gender.lambda: 0.25
  methods.infocensor.defaults.per_task.utkface_race.lambda: 0.25
  methods.infocensor.defaults.per_task.utkface_race.kappa: 0.5
  methods.infocensor.defaults.per_task.twitter_identity.lambda: 0.1
  methods.infocensor.defaults.per_task.twitter_identity.compression: 0.001
  methods.infocensor.defaults.per_task.twitter_gender.lambda: 0.1
  attack.schedule.whiten: false
  attack.schedule.patience: null
  attack.schedule.average_steps: 0
  attack.schedule.race: false
  attack.schedule.count_classes: false
  attack.auxiliary_patience: null
