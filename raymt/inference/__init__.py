"""Translating with a trained model: beam search, the Translator, and CTranslate2 exports."""
