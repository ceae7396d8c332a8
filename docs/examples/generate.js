// Streams an answer with Node.
//   npm install @grpc/grpc-js @grpc/proto-loader
//   node generate.js HOST:PORT MODEL PROMPT
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, model, text] = process.argv.slice(2);
const includeDirs = [path.join(__dirname, "../../protos")];
const definition = loader.loadSync("enginehouse/v1/runtime.proto", { includeDirs, defaults: true });
const { RuntimeService } = grpc.loadPackageDefinition(definition).enginehouse.v1;
const runtime = new RuntimeService(address, grpc.credentials.createInsecure());

const call = runtime.generateStream({ request: { model, text, options: { maxTokens: 32, temperature: 0 } } });
call.on("data", ({ deltas }) => deltas.forEach((delta) => process.stdout.write(delta.text)));
call.on("end", () => runtime.close());
call.on("error", (error) => {
  console.error(`${error.metadata.get("enginehouse-reason")}: ${error.details}`);
  process.exitCode = 1;
});
