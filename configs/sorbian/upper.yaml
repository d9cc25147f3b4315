# German and Upper Sorbian, from 60,000 pairs. General text wants a wider model than captions do.
include: common.yaml
languages: [de, hsb]
output: ../../runs/upper-sorbian
model: {width: 192, heads: 6, feed_forward: 768, dropout: 0.05}
train: {steps: 3200, accumulate: 4}
