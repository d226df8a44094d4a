# In a student's recipe, this replaces the end of recipe.yaml. run.sh fills in ROUND and MIN_CONFIDENCE.
train:
  - {name: transcribed, path: transcribed, split: train, probability: 0.4}
  - {name: labelled, path: labels-ROUND, probability: 0.6, where: {confidence: {min: MIN_CONFIDENCE}}}
mix_by: seconds
# Stronger masking, so that the student cannot just copy its teacher.
mask_time_prob: 0.2
mask_feature_prob: 0.4
