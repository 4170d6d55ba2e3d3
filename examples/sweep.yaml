# A sweep of InfoCensor's λ. List its jobs with `infocensor sweep examples/sweep.yaml --dry-run`,
# and run it without that flag. Whatever is left out here is as in params.yaml.
name: lambda
tasks: [health_gender]
methods: [standard, infocensor]
seeds: [0]
splits: [whole]
set:
  attack.classical: []  # Only the paper's two attacks.
  attack.settings_per_job: 1  # Each of an attack's eight settings is a Prefect task.
grid:
  methods.infocensor.lambda: [0.1, 0.5]
