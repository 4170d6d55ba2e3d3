"""Everything that touches MLflow. Result files are the truth, and MLflow mirrors them."""
