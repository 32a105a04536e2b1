"""The mathematics: the operator table, models, optimizers, tolerances and causes."""
