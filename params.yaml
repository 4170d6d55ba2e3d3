# Every hyperparameter of `dvc repro`. A misspelt key is an error that suggests the right one.
format_version: 2
profile: cpu  # Switch with `infocensor profile quick|cpu|paper`.

run:
  datasets:  # `infocensor data add NAME PATH` adds to this, and to the tasks.
    health: data/downloads/health.csv.zip
  tasks: [health_age, health_gender]  # <dataset>_<attribute>
  methods: [standard, adversarial, tiprdc, vae, infocensor, tilted]
  baselines: [noise, leace, prediction]  # Extra methods that are not in the paper.
  splits: [whole, train]  # Tables 1 and 4.
  seeds: [0]

# `sample` keeps that many random rows. `max_unusable` is the share of a source that may be damaged.
# In `split`, `validation` is a share of the training part, and `stop` of the attacker's rows.
preprocess:
  health:
    kind: health
    year: Y3
    min_varying: 0.05  # Keep a column if more than this share of rows exceed its median.
    sample: null
    max_unusable: 0.05
    split: {seed: 0, test: 0.2, validation: 0.1, auxiliary: 0.5, stop: 0.1}
  utkface:
    kind: utkface
    side: 50
    keep_repeats: false
    sample: null
    max_unusable: 0.05
    split: {seed: 0, test: 0.2, validation: 0.1, auxiliary: 0.5, stop: 0.1}
  twitter:
    kind: twitter
    min_tokens: 20
    min_tweets: 500
    max_tokens: 64
    min_count: 2  # Rarer words become <unk>.
    keep_repeats: false
    sample: null
    max_unusable: 0.05
    split: {seed: 0, test: 0.2, validation: 0.1, auxiliary: 0.5, stop: 0.1}

# By dataset. The rate is cut tenfold after each share of the epochs in `lr_cuts`.
# `auxiliary` and `transformer` belong to the de-censoring attack.
train:
  health:
    network: {kind: mlp, dim: 128, hidden: [256, 128], dropout: 0.1}
    schedule: {epochs: 20, batch_size: 128, lr: 0.001, weight_decay: 0.0005, lr_cuts: [0.5, 0.75]}
    auxiliary: {epochs: 20, batch_size: 128, lr: 0.001, weight_decay: 0.0, lr_cuts: [0.5, 0.75]}
    transformer: [256]
  utkface:
    network: {kind: cnn, dim: 128, hidden: [128], dropout: 0.1, channels: [16, 32, 64], centre_pixels: true}
    schedule: {epochs: 16, batch_size: 128, lr: 0.001, weight_decay: 0.0005, lr_cuts: [0.75, 0.9]}
    auxiliary: {epochs: 12, batch_size: 128, lr: 0.001, weight_decay: 0.0, lr_cuts: [0.75, 0.9]}
    transformer: [256]
  twitter:
    network:
      kind: lstm
      dim: 128
      hidden: [256, 128]
      dropout: 0.1
      embedding: 32
      embedding_scale: 0.1
      recurrent: 128
      pooling: mean  # Over the LSTM's states, or `last`.
      decoder_vocabulary: 1000
    schedule: {epochs: 14, batch_size: 128, lr: 0.003, weight_decay: 0.00001, lr_cuts: [0.75, 0.9]}
    auxiliary: {epochs: 20, batch_size: 128, lr: 0.001, weight_decay: 0.0, lr_cuts: [0.75, 0.9]}
    auxiliary_network: {kind: bag, hidden: [128], dropout: 0.3}  # An LSTM learns little from so few rows.
    transformer: [256, 256]

# A key that you set under a method applies to every task: `dvc exp run -S methods.infocensor.lambda=5`.
# To set it for one task or dataset, use `per_task`. While both are null, the value comes from
# `defaults`, which holds what we tuned for each task.
# Any method may have `dim`, `network` and `schedule`, which change those under `train`. For a method
# of your own, add a block with `class: path/to/file.py:Class`.
methods:
  standard: {}
  adversarial:
    lambda: null  # The weight of the adversary's loss.
    hidden: [256, 256]
    defaults:
      lambda: 0.1
      per_task:
        health_gender: {lambda: 1.0}
  tiprdc:
    gamma: null  # The weight of the privacy terms.
    lambda: 0.9  # The discriminator's share; the rest goes to the Jensen-Shannon term.
    hidden: [256, 256]
    critic_hidden: [128, 128]
    defaults:
      gamma: 0.1
      per_task:
        health_gender: {gamma: 1.0}
  vae:
    lambda: 0.00001
    beta: null  # The weight of the KL term.
    defaults:
      beta: 0.001
      per_task:
        twitter_identity: {beta: 0.0005}
        twitter_gender: {beta: 0.0005}
  infocensor:
    estimator: sampled  # Or `released`, the authors', or `exact`. Each needs its own lambda.
    dim: null  # The dimension of the release.
    lambda: null  # The weight of I(z;s).
    kappa: null  # The weight of I(ŷ;s).
    warm_up: null  # The share of the epochs over which lambda and kappa rise to their values.
    compression: null  # The weight of I(x;z). A warm-up needs a little, or the noise vanishes.
    alternations: 10
    temperature: 0.1
    per_task:
      health_age: {lambda: null, kappa: null, dim: null}
      health_gender: {lambda: null, kappa: null, dim: null}
    defaults:
      dim: 64
      lambda: 0.35
      kappa: 0.5
      warm_up: 0.8
      compression: 0.0002
      per_task:
        health_age: {lambda: 0.25, kappa: 0.1, dim: 16}
        health_gender: {lambda: 0.5, dim: 16}
        utkface:  # Faces are slow to learn, so it goes on from the trained `standard`.
          from_standard: true
          warm_up: 0.5
          schedule: {epochs: 24, lr: 0.002, shift: 2, flip: true}
        utkface_gender: {lambda: 0.25}
        utkface_race: {lambda: 0.15, kappa: 0.15}
        twitter_identity: {lambda: 0.1, compression: 0.0002}
        twitter_gender: {lambda: 0.2}
  tilted:  # The class from `prediction`'s classifier, tilted away from the attribute.
    lambda: null  # The points of accuracy that one point of leak is worth.
    metric: accuracy  # Or `balanced`, or `both`.
    defaults:
      lambda: 1.0
      per_task:
        health_age: {lambda: 1.1}
        utkface_gender: {lambda: 0.2}
        utkface_race: {lambda: 0.5}
        twitter_identity: {lambda: 0.5}
        twitter_gender: {lambda: 0.75}

baselines:
  noise: {scale: 2.0}  # As a multiple of the representation's standard deviation.
  leace: {}
  prediction:
    folds: 3  # A classifier for each, which learns from the others.
    trees: 100  # The most rounds of boosting beside an `mlp`.
    defaults:
      per_task:
        health:
          schedule: {epochs: 12, batch_size: 192}
        utkface:
          mirror: true
          schedule: {epochs: 24, batch_size: 192, lr: 0.002, shift: 2, flip: true}
        twitter:
          network: {kind: bag, hidden: [32], dropout: 0.3}
          schedule: {epochs: 14, batch_size: 192}
  # For a dataset with no target. The first two keep neighbours; `centroid` has a certificate.
  geometry:
    lambda: 1.0
    noise: 0.25
    width: 96
    schedule: {batch_size: 256, lr: 0.001, weight_decay: 0.0, lr_cuts: []}
  selective: {share: 0.3}  # Of the rows, which are sent as centroids.
  centroid: {lambda: 2.0, count: 32}

attack:
  grid: {lr: [0.001, 0.0001], dropout: [0.0, 0.1], weight_decay: [0.0, 0.0002]}
  schedule:
    epochs: 100
    batch_size: 128
    hidden: [256, 256]
    whiten: true
    lr_cuts: [0.5, 0.75]
    # A setting stops once its loss on the stop rows has not fallen by the share `min_gain` for
    # `patience` epochs and `patience_steps` steps. With `patience: null`, all epochs run.
    patience: 1
    patience_steps: 150
    min_gain: 0.0005
    transformer_min_gain: 0.02
    average_steps: 100  # Judge an attacker by a moving average of its weights; 0 for the last ones.
    check_steps: [30, 400]  # To measure that loss, shorter epochs are grouped and longer ones divided.
    race: true  # Also stop a setting that cannot catch up with those of the highest `lr`.
    count_classes: true  # Attack a released class from its table of counts, with no training.
  auxiliary_patience: 3
  # By default one job trains all eight settings. With 1, they are eight Prefect tasks, which can run
  # on different GPUs.
  settings_per_job: 8
  classical: [logistic, linear, trees, shallow_trees, neighbours, likelihood, lookup, quadratic, statistics, rounding, kernel, combined, inversion, reading]
  extra: []  # Your own attackers, each as path/to/file.py:Class.

certificate: {enabled: true, confidence: 0.95, draws: 10000}

# The paper's other tables and its figures. `infocensor studies` lists them here, which turns them on.
# DVC needs `{}` where none is listed.
studies:
  tables: {}
  figures: {}

# Where the work runs. Only `threads` changes the figures, by their rounding, and recomputes them.
compute:
  device: auto  # Or `cpu` or `cuda`.
  workers: null  # By default one per core. Up to four of them share each GPU.
  threads: 1  # Per worker.
  resubmissions: 2  # Of a job whose process died.
  start_minutes: 60  # How long a job that a worker has taken may wait to start while no other job runs.
  pool: null  # A Prefect work pool for training, attacks and sweeps.
  store: null  # The job cache: a folder or an s3:// URL. By default .infocensor/store.
  tracking_uri: null  # An MLflow server. By default MLFLOW_TRACKING_URI, or else mlflow.db.
