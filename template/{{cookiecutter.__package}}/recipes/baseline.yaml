# make train
{%- if cookiecutter.task == "custom" %}
module: {{ cookiecutter.__package }}.module.ProjectModule
datamodule: {{ cookiecutter.__package }}.data.ProjectData
trainer: {max_epochs: 15}
{%- else %}
base: {{ cookiecutter.task }}  # heldout's recipe, which the keys below lie over
data:
  # For your own data, change these two lines.
{%- if cookiecutter.task == "table" %}
  source: digits  # as in data/customers.csv
  target: digit  # the column to predict
{%- elif cookiecutter.task == "images" %}
  source: digits  # as in data/photos, with a folder for each class
  target: digit  # `label`, for such a folder
{%- elif cookiecutter.task == "sft" %}
  source: sample.jsonl  # with `prompt` and `completion`, or `messages`
  pretrained: tiny-random  # any causal language model, as in recipes/pretrained.yaml
{%- else %}
  source: sample.csv
  target: topic
  pretrained: null  # the vocabulary is learned from the training rows
{%- endif %}
model: {{ cookiecutter.__package }}.network.Network
module: {{ cookiecutter.__package }}.module.ProjectModule
optimizer: {lr: 0.003, weight_decay: 0.01}
trainer: {max_epochs: {{ 4 if cookiecutter.task == "sft" else 20 }}}
{%- endif %}
wandb:
  project: {{ cookiecutter.wandb_project | wandb_name | quoted }}
