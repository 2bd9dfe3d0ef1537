"""Results for people: rankings, `results.csv` and `report.html`. It loads no JAX or Kauldron."""
