extends: mnist-mlp
model: {input: [784]}
