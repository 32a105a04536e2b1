"""Every file format: recipes, data sets, weights, logs, goldens, runs and results."""
