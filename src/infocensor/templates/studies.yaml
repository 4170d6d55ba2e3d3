# What `infocensor studies` copies under `studies` in params.yaml.
tables:
  table2: {}  # Each information term alone.
  table3: {}  # All of a dataset's attributes at once.
figures:
  figure3: {points: 1500}
  figure4: {bins: 80}
  figure5: {lambda_factors: [0.25, 0.5, 1, 2, 4], kappa_factors: [0, 1, 4], draws: 10000}
  figure6: {lambda_factors: [0.25, 0.5, 1, 2, 4], kappa_factors: [0, 1, 4]}
  figure7: {lambda_factors: [0.25, 0.5, 1, 2, 4], kappa_factors: [0, 1, 4]}
  figure8: {dims: [2, 16, 64, 128]}
  figure9: {shares: [0.05, 0.1, 0.2, 0.5, 1.0]}
  frontier:
    curves:
      adversarial: {method: adversarial, vary: lambda, factors: [1, 10, 50]}
      tiprdc: {method: tiprdc, vary: gamma, factors: [1, 10, 50]}
      vae: {method: vae, vary: beta, factors: [1, 30, 300]}
      noise: {method: noise, vary: scale, factors: [0.5, 1, 1.5, 2]}
      infocensor: {method: infocensor, vary: lambda, factors: [0.25, 0.5, 1, 2, 4]}
      tilted: {method: tilted, vary: lambda, factors: [0.5, 1, 1.5]}
      released_estimator:
        method: infocensor
        set: {estimator: released, lambda: 0.25, dim: null, warm_up: 0, compression: 0}
        vary: lambda
        factors: [0.5, 1, 2, 4]
      exact_estimator:
        method: infocensor
        set: {estimator: exact, lambda: 0.1, dim: null, warm_up: 0, compression: 0}
        vary: lambda
        factors: [1, 2, 3]
      sampled_estimator:
        method: infocensor
        set: {estimator: sampled, lambda: 0.1, dim: null, warm_up: 0, compression: 0}
        vary: lambda
        factors: [1, 2, 4]
