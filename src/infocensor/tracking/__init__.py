"""All use of MLflow. The result files are the source of truth, and MLflow mirrors them."""
