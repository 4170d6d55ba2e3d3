# DVC decides which stages are due. Inside a stage every job is cached by its content, so a stage
# that runs again computes only what changed.
vars:
  - studies: {tables: {}, figures: {}}  # For a params.yaml that lists none.

stages:
  fetch:
    cmd: sh run_stage.sh fetch
    deps: [src/infocensor, models, stages, pipelines]
    params: [run.datasets, run.tasks]
    outs: [data/downloads]

  # Its output is links, so an edit of a linked file makes the stages that use it due.
  # It also fills the job cache from pulled outputs, so it runs first after any change.
  plugins:
    cmd: sh run_stage.sh plugins
    deps: [src/infocensor, models, stages, pipelines]
    params:
      - params.yaml:
    outs:
      - artifacts/plugins:
          cache: false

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
        - data/processed/${key}.folds

  train:
    matrix:
      task: ${run.tasks}
      method: ${run.methods}
    cmd: sh run_stage.sh train ${item.task} ${item.method}
    deps: [data/processed, "artifacts/plugins/${item.method}", src/infocensor, models, stages, pipelines]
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
    deps: [data/processed, artifacts/models, artifacts/plugins, src/infocensor, models, stages, pipelines]
    params: [profile, run, train, methods, baselines, attack, certificate]
    outs: [artifacts/results.json, artifacts/baselines]

  aggregate:
    cmd: sh run_stage.sh aggregate
    deps: [artifacts/results.json, src/infocensor, models, stages, pipelines]
    outs:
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
    metrics: [reports/metrics]
    plots: [reports/tradeoff.png]

  table:
    foreach: ${studies.tables}
    do:
      cmd: sh run_stage.sh study ${key}
      deps: [data/processed, artifacts/results.json, artifacts/plugins, src/infocensor, models, stages, pipelines]
      params: [profile, run, train, methods, attack, certificate, "studies.tables.${key}"]
      outs:
        - artifacts/studies/${key}.json
        - reports/${key}.csv
        - reports/${key}.md
        - reports/${key}.tex

  figure:
    foreach: ${studies.figures}
    do:
      cmd: sh run_stage.sh study ${key}
      deps: [data/processed, artifacts/results.json, artifacts/plugins, src/infocensor, models, stages, pipelines]
      params: [profile, run, train, methods, baselines, attack, certificate, "studies.figures.${key}"]
      outs:
        - artifacts/studies/${key}.json
        - reports/${key}.csv
        - reports/${key}.pdf
      plots:
        - reports/${key}.png

  report:
    cmd: sh run_stage.sh report
    deps: [artifacts, src/infocensor, models, stages, pipelines]
    params:
      - params.yaml:
    outs: [reports/index.html, reports/claims.csv]
