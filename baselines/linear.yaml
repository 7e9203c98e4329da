# A control: logistic regression, on tf-idf where the inputs are bags of words.
label: Linear
class_path: wudabench.methods.linear.LinearControl
revision: 2
settings: {word_weights: tfidf}
