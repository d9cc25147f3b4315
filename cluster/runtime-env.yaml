# ray job submit --runtime-env cluster/runtime-env.yaml --working-dir . -- raymt train CONFIG ...
#
# A job gets none of your shell's variables, and anyone with the cluster's token can read these.
# So keep MLFLOW_TRACKING_PASSWORD and the like in the environment that the head was started in.
env_vars:
  # `ray job stop` kills the driver after this long. With time to wait, it also updates MLflow.
  RAY_JOB_STOP_WAIT_TIME_S: "300"
  # MLFLOW_TRACKING_URI: http://mlflow.internal:5000
excludes: [/data, /runs, .venv, .raymt-cache, mlartifacts, mlflow.db]
# If the nodes lack raymt, name a wheel that they all see. An image starts much sooner.
# pip: [/shared/wheels/raymt-0.2.0-py3-none-any.whl]
