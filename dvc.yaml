# DVC decides which stages are due. Inside a stage every job is cached by its content, so a stage
# that runs again computes only what changed.
vars:
  - studies: {tables: {}, figures: {}}  # For a params.yaml that lists none.

stages:
  fetch:
    cmd: sh run_stage.sh fetch
    params: [run.datasets]
    outs: [data/downloads]

  # It hashes the code without its comments and docstrings, in a file for each group of stages.
  fingerprint:
    cmd: sh run_stage.sh fingerprint
    deps: [src/infocensor, models, stages, pipelines]
    outs:
      - artifacts/code: {cache: false, persist: true}

  preprocess:
    foreach: ${run.datasets}
    do:
      cmd: sh run_stage.sh preprocess ${key}
      deps: ["${item}", data/downloads/README.txt, artifacts/code/preprocess.txt]
      params:
        - preprocess.${key}
      outs:
        - data/processed/${key}.parquet
        - data/processed/${key}.json
        - data/processed/${key}.folds

  # It writes a file for each later stage, with the parameters, data and code of that stage's jobs.
  plan:
    cmd: sh run_stage.sh plan
    deps: [data/processed, artifacts/code/jobs.txt]
    params:
      - params.yaml:
    outs:
      - artifacts/plan: {cache: false, persist: true}

  train:
    matrix:
      task: ${run.tasks}
      method: ${run.methods}
    cmd: sh run_stage.sh train ${item.task} ${item.method}
    deps:
      - artifacts/plan/train/${item.task}-${item.method}.json
    outs:
      - artifacts/models/${item.task}-${item.method}
      - artifacts/curves/${item.task}-${item.method}.csv

  train_baseline:
    matrix:
      task: ${run.tasks}
      method: ${run.baselines}
    cmd: sh run_stage.sh train ${item.task} ${item.method}
    deps:
      - artifacts/plan/train/${item.task}-${item.method}.json
    outs:
      - artifacts/baselines/${item.task}-${item.method}
      - artifacts/curves/${item.task}-${item.method}.csv

  attack:
    foreach: ${run.splits}
    do:
      cmd: sh run_stage.sh attack ${item}
      deps: [artifacts/models, artifacts/baselines, "artifacts/plan/attack/${item}.json"]
      outs:
        - artifacts/attacks/${item}.json

  aggregate:
    cmd: sh run_stage.sh aggregate
    deps: [artifacts/attacks, artifacts/code/report.txt]
    params: [run.splits]
    outs:
      - artifacts/results.json
      - reports/summary.csv
      - reports/attacks.parquet
      - reports/limit.csv
      - reports/table1.csv
      - reports/table1.md
      - reports/table1.tex
      - reports/table4.csv
      - reports/table4.md
      - reports/table4.tex
      - reports/comparison.csv
      - reports/comparison.md
      - reports/comparison.tex
      - reports/protocol.txt
      - reports/tradeoff.pdf
    metrics: [metrics]
    plots: [reports/tradeoff.png]

  table:
    foreach: ${studies.tables}
    do:
      cmd: sh run_stage.sh study ${key}
      deps: ["artifacts/plan/studies/${key}.json", artifacts/code/report.txt]
      outs:
        - artifacts/studies/${key}.json
        - reports/${key}.csv
        - reports/${key}.md
        - reports/${key}.tex

  figure:
    foreach: ${studies.figures}
    do:
      cmd: sh run_stage.sh study ${key}
      deps: ["artifacts/plan/studies/${key}.json", artifacts/code/report.txt]
      outs:
        - artifacts/studies/${key}.json
        - reports/${key}.csv
        - reports/${key}.pdf
      plots:
        - reports/${key}.png

  report:
    cmd: sh run_stage.sh report
    deps: [artifacts/results.json, artifacts/studies, artifacts/code/report.txt]
    params:
      - params.yaml:
    outs:
      - reports/index.html
      - reports/claims.csv
      - artifacts/mirrored.txt: {cache: false, persist: true}

plots:
  - artifacts/curves:
      x: epoch
      y: [validation_accuracy, task_loss]
