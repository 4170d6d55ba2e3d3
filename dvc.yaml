# DVC decides which stages are due. Inside a stage every job is cached by its content, so a stage
# that runs again computes only what changed.
stages:
  fetch:
    cmd: sh run_stage.sh fetch
    deps: [src/infocensor, models, stages, pipelines]
    params: [run.datasets, run.tasks]
    outs: [data/downloads]

  preprocess:
    foreach: ${run.datasets}
    do:
      cmd: sh run_stage.sh preprocess ${key}
      deps: ["${item}", data/downloads/README.txt, src/infocensor, models, stages, pipelines]
      params:
        - preprocess.${key}
      outs:
        - data/processed/${key}.parquet
        - data/processed/${key}.json

  train:
    matrix:
      task: ${run.tasks}
      method: ${run.methods}
    cmd: sh run_stage.sh train ${item.task} ${item.method}
    deps: [data/processed, src/infocensor, models, stages, pipelines]
    params:
      - run.seeds
      - train
      - methods.${item.method}
    outs:
      - artifacts/models/${item.task}-${item.method}
    plots:
      - artifacts/curves/${item.task}-${item.method}.csv:
          x: epoch
          y: task_loss
          title: ${item.task}-${item.method}

  attack:
    cmd: sh run_stage.sh attack
    deps: [data/processed, artifacts/models, src/infocensor, models, stages, pipelines]
    params: [profile, run, train, baselines, attack, certificate]
    outs: [artifacts/results.json, artifacts/baselines]

  aggregate:
    cmd: sh run_stage.sh aggregate
    deps: [artifacts/results.json, src/infocensor, models, stages, pipelines]
    outs: [reports/summary.csv, reports/attacks.parquet, reports/table1.md, reports/table4.md]
    metrics: [reports/metrics]
    plots: [reports/tradeoff.png]
