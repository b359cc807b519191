// SlangPy's tensors, and Slang's buffers, textures and cooperative vectors, over torch's tensors.
//
// As with `users.slang`, each `si_` name here takes the place of the plain one in users' files.
module users_resources;

import users;

__include "users/resources/elements.slang";
__include "users/resources/buffers.slang";
__include "users/resources/tensors.slang";
__include "users/resources/textures.slang";
__include "users/resources/cooperative.slang";
__include "users/resources/smoothstep.slang";
