// Runs a tool loop through each of the AI SDK's providers, and prints what came back.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name] = process.argv.slice(2);
const connection = { baseURL: `${url}/v1`, apiKey: "none" };
const models = {
  compatible: createOpenAICompatible({ name: "gateway", includeUsage: true, ...connection })(name),
  chat: createOpenAI(connection).chat(name),
  responses: createOpenAI(connection).responses(name),
  messages: createAnthropic(connection)(name),
};
const request = {
  prompt: "Weather in Paris?",
  tools: {
    get_weather: tool({
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => `21 degrees in ${city}`,
    }),
  },
  stopWhen: stepCountIs(2),
  maxOutputTokens: 300,
  maxRetries: 0,
  providerOptions: { openai: { store: false } },
  onError: ({ error }) => {
    console.error(error);
    process.exit(1);
  },
};

async function summary(result) {
  const [first, last] = await result.steps;
  return {
    calls: first.toolCalls.map((call) => [call.toolName, call.input]),
    reasoning: first.reasoningText || null,
    text: last.text,
    output_tokens: last.usage.outputTokens,
  };
}

const seen = {};
for (const [provider, model] of Object.entries(models)) {
  seen[provider] = {
    whole: await summary(await generateText({ model, ...request })),
    streamed: await summary(streamText({ model, ...request })),
  };
}
const embedder = createOpenAI(connection).embedding("embedder");
seen.vectors = (await embedMany({ model: embedder, values: ["one", "three"] })).embeddings;
console.log(JSON.stringify(seen));
